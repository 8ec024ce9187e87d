"""Which tokens and which slot each request of a batch has, for the ops that keep a pool of states."""

from itertools import pairwise

from torch import Tensor


def request_tokens(x: Tensor, cu_seqlens: Tensor | None, batched: bool) -> list[list[tuple[int, ...]]]:
    """For each request, the index in `x` of each of its tokens."""
    if cu_seqlens is None:
        return [[(row, token) for token in range(x.shape[1])] for row in range(x.shape[0])]
    row = (0,) if batched else ()
    return [[(*row, token) for token in range(start, end)] for start, end in pairwise(cu_seqlens.tolist())]


def request_slot(slots: Tensor | None, request: int, pad_slot: int) -> int | None:
    """None for padding."""
    if slots is None:
        return request
    slot = int(slots[request])
    return None if slot < 0 or slot == pad_slot else slot
