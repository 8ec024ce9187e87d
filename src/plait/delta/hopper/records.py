"""The records of a ring or of drafts on Hopper, with a thread for each channel."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import column_index, reinterpret, row_index, running_sum, unswizzled
from plait.core.portable.numerics import exp
from plait.core.portable.views import load
from plait.delta.hopper.stages import D
from plait.delta.portable.records import Records, load_decays

BY_CHANNEL = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0]))  # a thread has a whole column


@gluon.jit
def shared_copy(x: gl.tensor) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, x.shape, unswizzled(2), x)


@gluon.jit
def piece(memory: gl.shared_memory_descriptor, SIZE: gl.constexpr, index: gl.tensor) -> gl.shared_memory_descriptor:
    return reinterpret(memory, gl.float32, [memory.numel // SIZE, SIZE], unswizzled(1)).index(index)


@gluon.jit
def load_records(records: Records, place: gl.tuple, live: gl.tensor, rows: gl.tensor, later: gl.tensor) -> gl.tuple:
    """(D, W, G_last) of the records whose bits are set in `live`, with the log decay `later` of what follows them.

    Records run backwards in D and W, so that no sums are subtracted.
    """
    row, head, key_head = place
    record, channels = records.block - 1 - row_index(records.block, BY_CHANNEL), column_index(D, BY_CHANNEL)
    wanted = (live >> record & 1) != 0
    next_g = load_decays(records, (row, head, record + 1), (live >> record & 2) != 0, channels, True)
    first_g = load_decays(records, (row, head, 0), (live & 1) != 0, channels, True)
    keys = load(records.k, (row, key_head, record, channels), wanted)
    updates = load(records.d, (row, head, record, rows), wanted)
    return updates, keys * exp(running_sum(next_g, 0) + later), gl.sum(next_g, 0)[None, :] + first_g + later


@gluon.jit
def live_bits(ring: Records, cursor: gl.tensor) -> gl.tensor:
    return ((1 << cursor) - 1) & ((1 << (ring.block - 1)) - 1)  # the last is never live, which spares its loads
