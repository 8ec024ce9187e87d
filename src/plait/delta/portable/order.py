"""Lets a step take its requests in a better order than the batch's: by slot, or on a ring with flushes first.

Memory takes an update in place 2 to 3% faster if the addresses only rise. The gain shrinks with the gaps between them,
so it is only sought in a nearly full pool, where no sort is needed: each slot has a turn, and looks for its request.
Turn i also fills in the output of request i, if no turn serves that.
"""

import triton
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.views import View, at
from plait.delta.calls import DecodeCall
from plait.delta.portable.records import Cursors, find_cursor
from plait.delta.portable.slots import find_slot, guess_slot

SEARCH_WIDTH = tl.constexpr(256)
_MOST_REQUESTS = 2 * SEARCH_WIDTH.value  # every program reads all of `slots`
_SHARED = tl.constexpr(1 << 16)  # more than any count of requests
_LEAST_BYTES = 64 << 20  # of states. Fewer would mostly wait in L2


def goes_by_slot(call: DecodeCall) -> bool:
    requests, pool_size = call.v.shape[0], call.state.shape[0]
    if call.slots is None or call.ring_d is not None or requests > _MOST_REQUESTS or is_batch_invariant():
        return False
    state_bytes = call.state.shape[1:].numel() * call.state.element_size()
    return requests <= pool_size <= 4 * requests // 3 and requests * state_bytes >= _LEAST_BYTES


@triton.jit
def _search(slots: View, requests: tl.tensor, among: tl.tensor, turns: tl.tuple, own_slot: tl.tensor) -> tl.tuple:
    """(the last request in this turn's slot, two counts that share one sum)"""
    turn, later_turn = turns
    taken = tl.load(at(slots, (among,)), among < requests, other=-1)
    counts = (taken == later_turn).to(tl.int32) + tl.where((taken == own_slot) & (among > turn), _SHARED, 0)
    return tl.max(tl.max(tl.where(taken == turn, among, -1), 1), 0), tl.sum(tl.sum(counts, 1), 0)


@triton.jit
def take_turn(
    slots: View, turns: tl.tuple, requests: tl.tensor, pool_size: tl.tensor, pad_slot: tl.tensor, lanes: tl.tensor
) -> tl.tuple:
    """For `turns` of (i, a later one), and `lanes` of [1, SEARCH_WIDTH].

    Returns (the request in slot i or -1, whether the later slot has one, whether request i gets no turn, whether it is
    padding). Of requests that share a slot, only the last gets a turn.
    """
    turn = turns[0]
    own_slot, padding, owned = find_slot(slots, tl.minimum(turn, requests - 1), pool_size, pad_slot)
    owner, counts = _search(slots, requests, lanes, turns, own_slot)
    if requests > SEARCH_WIDTH:
        later_owner, more = _search(slots, requests, SEARCH_WIDTH + lanes, turns, own_slot)
        owner, counts = tl.maximum(owner, later_owner), counts + more
    unserved = (turn < requests) & (~owned | (counts >= _SHARED))
    return tl.where(turn == pad_slot, -1, owner), (counts & (_SHARED - 1)) != 0, unserved, padding


@triton.jit
def guess_turn(slots: View | None, turn: tl.tensor, pool_size: tl.tensor, BY_SLOT: tl.constexpr) -> tl.tuple:
    """As `guess_slot`."""
    if BY_SLOT:
        return turn, True
    else:
        return guess_slot(slots, turn, pool_size)


@triton.jit
def flushes_first(
    slots: View | None, cursors: Cursors, turn: tl.tensor, partner: tl.tensor, pool_size: tl.tensor, pad_slot: tl.tensor
) -> tl.tensor:
    """The request for this turn. Two partners trade turns if only the later one flushes.

    A flush takes longer than a read, so one among the last blocks would leave the rest of the GPU waiting.
    """
    own_slot, _, owned = find_slot(slots, turn, pool_size, pad_slot)
    other_slot, _, other_owned = find_slot(slots, partner, pool_size, pad_slot)
    own_flush = find_cursor(cursors, turn, own_slot, owned, 1)[2]
    other_flush = find_cursor(cursors, partner, other_slot, other_owned, 1)[2]
    return tl.where((own_flush != other_flush) & (other_flush == (turn < partner)), partner, turn)
