"""Decides how a batch with few heads fills the GPU: which requests are cut, and which runs get two blocks.

A run with two blocks, each with half of the values, is faster and gives the same bits. Only the device knows the
requests' lengths, so the host sets bounds and the plan decides within them.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.launch import ceil_div
from plait.core.portable.ragged import count_longer
from plait.core.portable.views import View
from plait.delta.calls import SNAPSHOT_TOKENS

_HALVES_SPEED = tl.constexpr(1.5)  # of two blocks against one, for GDN


class Split(NamedTuple):
    first_span: int  # the tokens in a request's first piece
    span: int  # and in a later one
    longest_whole: int  # longer requests are split
    later_pieces: int  # the most that the batch can have, besides each request's first


def shortest_span(group: int) -> int:
    """Shorter pieces would gain little, and their carries would take more memory than their q and k."""
    return max(512, 448 * group)


def _rounded_up(tokens: float) -> int:
    return math.ceil(tokens / SNAPSHOT_TOKENS) * SNAPSHOT_TOKENS


def _spans(total: int, later: int, lead: float, shortest: int) -> tuple[int, int]:
    """Of a first piece and of `later` more, where the first should be `lead` times as long as the others."""
    first = _rounded_up(total / (later / lead + 1))
    span = max(shortest, first if lead == 1 else _rounded_up((total - first) / later))
    return max(first, span), span


def choose_split(batch: int, tokens: int, requests: int, share: int, group: int, rerun: bool, mixes: bool) -> Split:
    """Cuts the batch's tokens so that the `share` of processors that each head has all end together.

    A later piece has two runs. The first has one, which gets two blocks and more tokens if a processor is left over
    and the kernel `mixes` half and whole blocks. With `rerun`, the runs take two rounds and the reruns a third, which
    only pays beyond three pieces.
    """
    total, later = batch * tokens, share if rerun else (share - 1) // 2
    if later <= 0:
        return Split(1, 1, tokens, 0)
    halves_speed, shortest = _HALVES_SPEED.value if mixes and not rerun else 1, shortest_span(group)
    first, span = _spans(total, later, halves_speed if share % 2 == 0 else 1, shortest)
    if (fewer := (share // 2 - requests) // 2) > 0:  # so few pieces that every run has two blocks
        even, _ = _spans(total, fewer, 1, shortest)
        if even < halves_speed * span:
            first = span = even
    longest_whole = 3 * span if rerun else first + span // 2
    if is_batch_invariant() or tokens <= longest_whole:
        return Split(1, 1, tokens, 0)
    return Split(first, span, longest_whole, ceil_div(total - first, span))


def paired_entries(entries: int, requests: int, share: int, mixes: bool) -> range:
    """Those of a table that have a second block: all if there is room, or else the longest requests'."""
    if 2 * entries <= share:
        return range(entries)
    return range(entries - requests, entries - requests + min(requests, share // 2) * mixes)


@triton.jit
def gains_from_halves(
    cu_seqlens: View | None, size: tl.tensor, rank: tl.tensor, requests: tl.tensor, tokens: tl.tensor, share: tl.tensor
) -> tl.tensor:
    """Whether a request's run of `size` tokens, which `rank` longer ones precede, should use its second block.

    It should if it outlasts an even share of the batch, and whatever its block displaces fits into the time it saves.
    """
    rivals, total = count_longer(cu_seqlens, size * (1 - 1 / _HALVES_SPEED), requests, tokens)
    return (size.to(tl.int64) * share > total) & (rivals + rank < share)
