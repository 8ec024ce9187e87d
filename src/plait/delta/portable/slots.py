"""Finds a request's slot in a pool, and bounds it."""

import triton
import triton.language as tl

from plait.core.portable.views import View, at, fetch


@triton.jit
def find_slot(slots: View | None, request: tl.tensor, pool_size: tl.tensor, pad_slot: tl.tensor) -> tl.tuple:
    """(slot, padding, owned). A slot that is neither padding nor owned is out of range."""
    if slots is None:
        return request, False, True
    else:
        slot = fetch(slots, (request,), None)
        padding = (slot < 0) | (slot == pad_slot)
        return slot, padding, ~padding & (slot < pool_size)


@triton.jit
def resumes(has_state: View | None, request: tl.tensor) -> tl.tensor:
    if has_state is None:
        return True
    else:
        return fetch(has_state, (request,), None) != 0


@triton.jit
def filler(harmless: tl.tensor) -> tl.tensor:
    """The output of rows that are not computed: zero for padding, NaN for a request with an index out of range."""
    return tl.where(harmless != 0, 0.0, float("nan"))


@triton.jit
def guess_slot(slots: View | None, request: tl.tensor, pool_size: tl.tensor) -> tl.tuple:
    """(slot, whether it is in the pool), only good for prefetching: the kernel before may still be writing `slots`."""
    slot = request
    if slots is not None:
        slot = tl.load(at(slots, (request,)), cache_modifier=".cg")  # which leaves no stale copy in L1
    return slot, (slot >= 0) & (slot < pool_size)
