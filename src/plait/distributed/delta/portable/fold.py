"""Takes a sequence's state through its pieces' maps, S' = S M + B, and leaves each state where its rank will get it.

The rows of S are independent. A program keeps a few of one head's in registers, from the first piece to the last.
"""

import triton
import triton.language as tl

from plait.core.portable.launch import ceil_div, describe, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import dot32
from plait.distributed.delta.calls import FoldCall, Place, Step

_STEP_FIELDS, _PLACE_FIELDS = tl.constexpr(len(Step._fields)), tl.constexpr(len(Place._fields))
_MAX_KEY_DIM = 256
_ROWS = 16
_SLAB_ELEMENTS = 4096  # of M in one product


@triton.jit
def _read_step(steps: tl.tensor, step: tl.tensor, head: tl.tensor) -> tl.tuple:
    """(the head's first row of B, that of M, its entry of `replies` or a negative number)"""
    fields = steps + step * _STEP_FIELDS
    shift, reply = head * tl.load(fields + 2), tl.load(fields + 3)
    entry = tl.where(reply < 0, reply, reply + head * tl.load(fields + 4))
    return tl.load(fields) + shift, tl.load(fields + 1) + shift, entry


@kernel
def fold_kernel(
    maps: tl.tensor,
    replies: tl.tensor,
    steps: tl.tensor,
    chains: tl.tensor,
    finals: tl.tensor,
    heads: int,
    ranks: int,
    V: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    BK: tl.constexpr,
    SLAB: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (V + ROWS - 1) // ROWS
    sequence, head = tl.program_id(0) // TILES // heads, tl.program_id(0) // TILES % heads
    rows, channels = tl.program_id(0) % TILES * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BK)[None, :]
    cells, inside = rows * K + channels, (rows < V) & (channels < K)
    follow_previous_kernel()

    first, stop = tl.load(chains + sequence), tl.load(chains + sequence + 1)
    added, _, entry = _read_step(steps, first, head)
    state = tl.load(maps + added * K + cells, inside, other=0)
    tl.store(replies + entry * (V * K) + cells, state, inside & (entry >= 0))
    for step in tl.range(first + 1, stop, num_stages=STAGES):
        added, transition, entry = _read_step(steps, step, head)
        slabs = state.reshape(ROWS, BK // SLAB, SLAB)
        state = tl.load(maps + added * K + cells, inside, other=0)
        for slab in tl.static_range(BK // SLAB):
            left = tl.sum(tl.where(tl.arange(0, BK // SLAB)[None, :, None] == slab, slabs, 0), 1)
            inner = slab * SLAB + tl.arange(0, SLAB)[:, None]
            right = tl.load(maps + transition * K + (inner * K + channels), (inner < K) & (channels < K), other=0)
            state = dot32(left, right, state, "tf32x3")
        tl.store(replies + entry * (V * K) + cells, state, inside & (entry >= 0))
    for rank in range(ranks):
        place = finals + rank * _PLACE_FIELDS
        tl.store(replies + (tl.load(place) + head * tl.load(place + 1) + sequence) * (V * K) + cells, state, inside)


def why_not(call: FoldCall) -> str | None:
    if call.maps.shape[1] > _MAX_KEY_DIM:
        return f"the key size {call.maps.shape[1]} is above the kernel's {_MAX_KEY_DIM}"
    return None


def launch(call: FoldCall) -> None:
    _, value_dim, key_dim = call.replies.shape
    block_k, device = padded(key_dim, 16), call.maps.device
    has_room = describe(device).shared_memory >= 3 * block_k**2 * call.maps.element_size()  # to prefetch a whole M
    run(
        fold_kernel,
        ((len(call.chains) - 1) * call.heads * ceil_div(value_dim, _ROWS),),
        device,
        call.maps,
        call.replies,
        call.steps,
        call.chains,
        call.finals,
        call.heads,
        len(call.finals),
        V=value_dim,
        K=key_dim,
        ROWS=_ROWS,
        BK=block_k,
        SLAB=block_k if has_room else min(block_k, _SLAB_ELEMENTS // block_k),
        STAGES=3 if has_room else 1,
        num_warps=8,
    )
