"""The states that a prefill reads and writes, and whether a request's indices into them are in range."""

from collections.abc import Callable
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from plait.core.portable.views import View, fetch, view
from plait.delta.calls import SNAPSHOT_TOKENS, PrefillCall
from plait.delta.portable.slots import find_slot

SPACING = tl.constexpr(SNAPSHOT_TOKENS)


class States(NamedTuple):
    pool: View | None
    slots: View | None
    has_state: View | None
    every_chunk: View | None
    snapshots: View | None
    snapshot_chunk: View | None
    update: tl.constexpr
    compute_padding: tl.constexpr


def states_of(call: PrefillCall, view_states: Callable[[Tensor], View | None] = view) -> States:
    pool, every_chunk, snapshots = (
        None if x is None else view_states(x) for x in (call.state, call.chunk_states, call.snapshot_states)
    )
    return States(
        pool,
        view(call.slots),
        view(call.has_state),
        every_chunk,
        snapshots,
        view(call.snapshot_chunk),
        tl.constexpr(call.update_state),
        tl.constexpr(call.compute_padding),
    )


@triton.jit
def admit(
    states: States,
    request: tl.tensor,
    length: tl.tensor,
    valid: tl.tensor,
    chunk_row: tl.tensor,
    pool_size: tl.tensor,
    pad_slot: tl.tensor,
    chunk_rows: tl.tensor,
) -> tl.tuple:
    """(slot, owned, computed, harmless, the token of its snapshot or a negative number) of a request.

    One that is not computed is either harmless padding or has an index out of range.
    """
    slot, padding, owned = find_slot(states.slots, request, pool_size, pad_slot)
    skipped = padding & (not states.compute_padding)
    in_range, snapshot_at = padding | owned, -1
    if states.every_chunk is not None:
        in_range &= chunk_row + tl.cdiv(length, SPACING) <= chunk_rows
    if states.snapshots is not None:
        snapshot_chunk = fetch(states.snapshot_chunk, (request,), None)
        in_range &= snapshot_chunk <= length // SPACING
        snapshot_at = tl.maximum(snapshot_chunk, -1).to(tl.int32) * SPACING
    return slot, owned, valid & in_range & (not skipped), skipped & valid, snapshot_at
