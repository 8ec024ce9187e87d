"""Copies the final states into their slots. PyTorch could not leave out the padding without reading the slots back."""

import triton.language as tl

from plait.core.portable.launch import ceil_div, follow_previous_kernel, kernel, run
from plait.core.portable.views import View, load, store, view
from plait.delta.portable.slots import find_slot
from plait.distributed.delta.calls import StoreCall

_CELLS = 2048


@kernel
def store_kernel(
    finals: View,
    pool: View,
    sequences: tl.tensor,
    slots: View | None,
    heads: int,
    pool_size: int,
    pad_slot: int,
    V: tl.constexpr,
    K: tl.constexpr,
    CELLS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (V * K + CELLS - 1) // CELLS
    final, head = tl.program_id(0) // TILES // heads, tl.program_id(0) // TILES % heads
    flat = tl.program_id(0) % TILES * CELLS + tl.arange(0, CELLS)
    cells, inside = (head, flat // K, flat % K), flat < V * K
    follow_previous_kernel()

    slot, _, owned = find_slot(slots, tl.load(sequences + final), pool_size, pad_slot)
    if owned:
        store(pool, (slot,) + cells, load(finals, (final,) + cells, inside), inside)


def launch(call: StoreCall) -> None:
    count, heads, value_dim, key_dim = call.finals.shape
    run(
        store_kernel,
        (count * heads * ceil_div(value_dim * key_dim, _CELLS),),
        call.pool.device,
        view(call.finals),
        view(call.pool),
        call.sequences,
        view(call.slots),
        heads,
        call.pool.shape[0],
        call.pad_slot,
        V=value_dim,
        K=key_dim,
        CELLS=_CELLS,
        num_warps=4,
    )
