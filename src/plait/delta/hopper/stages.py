"""The ring of chunks in shared memory: what a stage holds, and how it passes between roles."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from plait.core.hopper.primitives import allocate_barriers, reinterpret, set_barriers, swizzled, sync_warps, unswizzled

C = gl.constexpr(32)  # tokens in a chunk
BLOCK = gl.constexpr(8)  # tokens in a block of it
BLOCKS = gl.constexpr(C // BLOCK)
D = gl.constexpr(128)  # channels of a key or value
STRIP = gl.constexpr(64)  # channels. A tile is stored as strips this wide, one after the other
STRIPS = gl.constexpr(D // STRIP)
ROWS = gl.constexpr(64)  # of the state, in one warpgroup. They take as many columns of the values and the output
# KDA's readers are scaled up by 2^READER_SHIFT, which centres a chunk's decay in the range of bf16. Its state is held
# scaled down by 2^STATE_SHIFT, so that their product stays in range.
READER_SHIFT = gl.constexpr(112)
STATE_SHIFT = gl.constexpr(64)
ROOM = gl.constexpr(123)  # a factor between two references is stored 2^ROOM too large, lest it underflow by itself
ONE = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # the layout of a flag


class Stage(NamedTuple):
    """One chunk or, with a leading axis on every member, the whole ring."""

    readers: gl.shared_memory_descriptor  # [2 C, D]: keys above queries. KDA's decay from the chunk's start
    writers: gl.shared_memory_descriptor  # [2 C, D]: KDA's keys decayed to its end, in two parts. GDN uses its keys
    v: gl.shared_memory_descriptor  # [C, D] or the block's half of it. The output replaces it
    solved: gl.shared_memory_descriptor  # [2 C, C]: T above P T
    solved_rest: gl.shared_memory_descriptor  # what T's rounding left over. KDA stores P T's too, unused
    factors: gl.shared_memory_descriptor  # [2 C]: for the state's product with each reader; negated for keys
    decay: gl.shared_memory_descriptor  # [D], or [1] for GDN
    lengths: gl.shared_memory_descriptor  # [2 C]: of the readers, unless they are normalised
    to_end: gl.shared_memory_descriptor  # factors that take the writers to the chunk's end: [C], or KDA's table
    steep: gl.shared_memory_descriptor  # [1]: whether KDA's blocks of tokens have references of their own
    # GDN's, each [2 C]:
    beta: gl.shared_memory_descriptor
    sums: gl.shared_memory_descriptor  # G in base 2
    units: gl.shared_memory_descriptor  # the factors that give the readers unit length
    # Barriers, in the order in which a chunk passes them:
    loaded: gl.shared_memory_descriptor
    decayed: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    free: gl.shared_memory_descriptor


@gluon.jit
def allocate_ring(DTYPE: gl.constexpr, VALUES: gl.constexpr, PER_CHANNEL: gl.constexpr) -> Stage:
    """It leaves `free` to be set, once the number of scans is known."""
    STAGES: gl.constexpr = 4 if PER_CHANNEL else 7
    OPERAND: gl.constexpr = gl.bfloat16 if PER_CHANNEL else DTYPE
    SCALES: gl.constexpr = gl.bfloat16 if PER_CHANNEL else gl.float32
    FLAT: gl.constexpr = unswizzled(1)
    GDN_ROWS: gl.constexpr = 1 if PER_CHANNEL else 2 * C
    readers = gl.allocate_shared_memory(OPERAND, [STAGES, 2 * C, D], swizzled(D))
    ring = Stage(
        readers,
        gl.allocate_shared_memory(OPERAND, [STAGES, 2 * C, D], swizzled(D)) if PER_CHANNEL else readers,
        gl.allocate_shared_memory(DTYPE, [STAGES, C, VALUES], swizzled(VALUES)),
        gl.allocate_shared_memory(OPERAND, [STAGES, 2 * C, C], swizzled(C)),
        gl.allocate_shared_memory(OPERAND, [STAGES, 2 * C if PER_CHANNEL else C, C], swizzled(C)),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * C], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, D if PER_CHANNEL else 1], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, 2 * C], FLAT),
        gl.allocate_shared_memory(SCALES, [STAGES, 2 * BLOCKS * D if PER_CHANNEL else C], FLAT),
        gl.allocate_shared_memory(gl.int32, [STAGES, 1], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, GDN_ROWS], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, GDN_ROWS], FLAT),
        gl.allocate_shared_memory(gl.float32, [STAGES, GDN_ROWS], FLAT),
        allocate_barriers(STAGES),
        allocate_barriers(STAGES),
        allocate_barriers(STAGES),
        allocate_barriers(STAGES),
    )
    set_barriers(ring.loaded, 1 if PER_CHANNEL else 2)  # GDN's gates come separately
    set_barriers(ring.decayed, 1)
    set_barriers(ring.ready, 1)
    return ring


@gluon.jit
def stage_of(ring: Stage, index: gl.tensor) -> Stage:
    return Stage(
        ring.readers.index(index),
        ring.writers.index(index),
        ring.v.index(index),
        ring.solved.index(index),
        ring.solved_rest.index(index),
        ring.factors.index(index),
        ring.decay.index(index),
        ring.lengths.index(index),
        ring.to_end.index(index),
        ring.steep.index(index),
        ring.beta.index(index),
        ring.sums.index(index),
        ring.units.index(index),
        ring.loaded.index(index),
        ring.decayed.index(index),
        ring.ready.index(index),
        ring.free.index(index),
    )


@gluon.jit
def step_on(ring: Stage, index: gl.tensor, parity: gl.tensor, STEP: gl.constexpr) -> gl.tuple:
    """The stage STEP chunks later, and the parity of its lap."""
    wraps = index + STEP >= ring.ready.shape[0]
    return gl.where(wraps, index + STEP - ring.ready.shape[0], index + STEP), parity ^ wraps.to(gl.int32)


@gluon.jit
def retyped(tile: gl.shared_memory_descriptor, DTYPE: gl.constexpr) -> gl.shared_memory_descriptor:
    """The memory of a tile [2 C, D] as another 16-bit type."""
    if tile.dtype == DTYPE:
        return tile
    else:
        return reinterpret(tile, DTYPE, [2 * C, D], swizzled(D))


@gluon.jit
def publish() -> None:
    """Makes what this partition wrote to shared memory visible to all its warps, and to tensor cores."""
    fence_async_shared()
    sync_warps()
