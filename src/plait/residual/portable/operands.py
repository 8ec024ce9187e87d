"""A residual call as the Triton and Gluon kernels take it."""

from typing import NamedTuple, cast

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from plait.core.portable.launch import INTERPRETED, padded
from plait.core.portable.views import View, at, loose_view, view
from plait.residual.calls import ResidualCall

_LEAST_SEPARATE = 8  # separate rows are padded to a power of two, so that few counts compile a kernel


class Sources(NamedTuple):
    """A token's rows, in the order in which they are read."""

    summands: tuple[View, ...]
    prefix: View
    addend: View | None
    frozen: tuple[View, ...]  # see `frozen_row`


class Weights(NamedTuple):
    score: View
    factor: View | None
    norm: View | None
    premixed_score: View | None


class Results(NamedTuple):
    outs: tuple[View, ...]
    prefix: View | None
    bank: View
    scores: View | None


def operands(call: ResidualCall) -> tuple[object, ...]:
    """(sources, weights, results, count, written_row, scale, eps, norm_eps). The row is -1 if none is written."""
    frozen, count = call.frozen()
    if len(frozen) > 1:
        frozen += frozen[:1] * (padded(count, _LEAST_SEPARATE) - count)
    summands, frozen_views, outs = (
        cast(tuple[View, ...], tuple(map(view, group))) for group in (call.summands, frozen, (call.out, *call.copies))
    )
    return (
        Sources(summands, view(call.prefix), view(call.addend), frozen_views),
        Weights(
            view(call.score_weight), view(call.score_factor), view(call.norm_weight), loose_view(call.premixed_score)
        ),
        Results(outs, view(call.prefix_out), view(call.bank), loose_view(call.scores)),
        count,
        call.nvb if call.write_prefix else -1,
        call.scale,
        call.eps,
        call.norm_eps,
    )


@triton.jit
def _choosable(pointer: tl.tensor) -> tl.tensor:
    """AMD's compiler cannot choose between pointers. Elsewhere a number would hide their alignment."""
    if not INTERPRETED:
        if is_hip():
            pointer = pointer.to(tl.int64)
    return pointer


@triton.jit
def frozen_row(frozen: tl.tuple, token: tl.tensor, row: tl.tensor) -> tl.tensor:
    """Points at the start of a row. `frozen` is one tensor [tokens, rows, hidden], or one such for each row."""
    if len(frozen) == 1:
        start = at(frozen[0], (token, row))
    else:
        start = _choosable(at(frozen[0], (token,)))
        for other in tl.static_range(1, len(frozen)):
            start = tl.where(row == other, _choosable(at(frozen[other], (token,))), start)
    return start.to(frozen[0].base.dtype)
