"""Decides how a batch with few heads fills the GPU: which requests are cut, and which runs get two blocks.

A run with two blocks, each with half of the values, is faster and gives the same bits. Only the device knows the
requests' lengths, so both decisions are lengths above which it acts.
"""

import math
from typing import NamedTuple

from plait.core.backend import is_batch_invariant
from plait.core.portable.launch import ceil_div
from plait.delta.calls import SNAPSHOT_TOKENS

_HALVES_SPEED = 1.38  # of two blocks against one, for GDN
_MOST_MIXED_TOKENS = 1 << 15


class Split(NamedTuple):
    first_span: int  # the tokens in a request's first piece
    span: int  # and in a later one
    longest_whole: int  # longer requests are split
    later_pieces: int  # the most that the batch can have, besides each request's first


class Halves(NamedTuple):
    """A table's runs get two blocks for each head from entry `first` on, if they are longer than `longest_unhalved`."""

    first: int
    longest_unhalved: int


def shortest_span(group: int) -> int:
    """Shorter pieces would gain little, and their carries would take more memory than their q and k."""
    return max(512, 448 * group)


def _rounded_up(tokens: float) -> int:
    return math.ceil(tokens / SNAPSHOT_TOKENS) * SNAPSHOT_TOKENS


def may_mix(requests: int, tokens: int, share: int, per_channel: bool) -> bool:
    """Whether half and whole blocks may run side by side. Many requests use the spare processors better themselves.

    The two kinds slow each other on neighbouring processors, probably through a shared instruction cache. KDA always
    loses by mixing them, and GDN lost in a batch of 2^17 tokens.
    """
    return 2 * requests <= share and tokens <= _MOST_MIXED_TOKENS and not per_channel


def choose_split(batch: int, tokens: int, share: int, group: int, rerun: bool, mixes: bool) -> Split:
    """Cuts the batch's tokens so that the `share` of processors that each head has all end together.

    A later piece has two runs. The first has one, which gets two blocks and more tokens if a processor is left over.
    With `rerun`, the runs take two rounds and the reruns a third, which only pays beyond three pieces.
    """
    total, later = batch * tokens, share if rerun else (share - 1) // 2
    if later <= 0:
        return Split(1, 1, tokens, 0)
    leads = not rerun and share % 2 == 0 and mixes
    first = _rounded_up(total / (later / _HALVES_SPEED + 1 if leads else later + 1))
    span = max(shortest_span(group), _rounded_up((total - first) / later) if leads else first)
    first = max(first, span)
    longest_whole = 3 * span if rerun else first + span // 2
    if is_batch_invariant() or tokens <= longest_whole:
        return Split(1, 1, tokens, 0)
    return Split(first, span, longest_whole, ceil_div(total - first, span))


def choose_halves(entries: int, requests: int, share: int, span: int, mixes: bool) -> Halves:
    """Every run if there is room. Or else, among few requests, those that would end last: a table ends with theirs."""
    if 2 * entries <= share:
        return Halves(0, -1)
    return Halves(entries - requests if mixes else entries, span)
