"""Reads a batch's boundaries on the host, for the full checks and the `torch` backend."""

from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from plait.core.checks import fail


class Span(NamedTuple):
    """A request's tokens are `x[row, start:end]`."""

    row: int
    start: int
    end: int


def read_spans(function: str, name: str, cu_seqlens: Tensor | None, x: Tensor) -> list[Span]:
    """Where each request lies in `x`, which is [batch, tokens, ...] and has one row if it is packed."""
    batch, tokens = x.shape[:2]
    if cu_seqlens is None:
        return [Span(row, 0, tokens) for row in range(batch)]
    bounds = cu_seqlens.tolist()
    for index, bound in enumerate(bounds):
        if not 0 <= bound <= tokens:
            fail(function, f"{name}[{index}] is {bound}, but there are {tokens} tokens", "check the lengths")
        if index and bound < bounds[index - 1]:
            fail(
                function,
                f"{name} falls from {bounds[index - 1]} to {bound} at index {index}",
                "pass running totals of the lengths, starting with 0",
            )
    if bounds[0] != 0:
        fail(function, f"{name} starts with {bounds[0]}, but must start with 0", "put 0 before the running totals")
    return [Span(0, start, end) for start, end in pairwise(bounds)]
