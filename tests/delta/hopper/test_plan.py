"""How a batch is cut into runs. The plan is plain Triton, so this needs no GPU."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait.delta.calls import PrefillCall
from plait.delta.hopper.plan import CARRIES, Run
from plait.delta.hopper.prefill import make_plan
from plait.delta.hopper.split import choose_halves, choose_split
from tests.support import DEVICE, boundaries


@pytest.fixture(autouse=True, scope="module")
def splitting_allowed():
    with plait.batch_invariant(False):
        yield


def planned(lengths, split):
    v = torch.empty(1, sum(lengths), 1, 128, device=DEVICE)
    call = PrefillCall(*[None] * len(PrefillCall._fields))._replace(
        q=v, v=v, cu_seqlens=boundaries(lengths), pad_slot=-1, compute_padding=False, update_state=True
    )
    table, _ = make_plan(call, v, len(lengths), split, rerun=False)
    return [Run(*entry) for entry in table.tolist()]


@given(st.lists(st.integers(1, 2500), min_size=1, max_size=3), st.integers(3, 16), st.booleans())
def test_pieces_cover_each_request_in_order(lengths, share, mixes):
    split = choose_split(1, sum(lengths), share, 1, False, mixes)
    table = planned(lengths, split)
    from_zero, firsts = table[: 2 * split.later_pieces : 2], table[2 * split.later_pieces :]
    ends, joined = [0, *accumulate(lengths)], 0
    assert sorted(first.request for first in firsts) == list(range(len(lengths)))
    for first in firsts:
        second = first.last_carry // CARRIES.value
        later = from_zero[second : second + from_zero[second].joined] if first.last_carry >= 0 else []
        borders = list(accumulate([first.length, *(run.length for run in later)], initial=ends[first.request]))
        assert [run.start for run in (first, *later)] == borders[:-1]
        assert borders[-1] == ends[first.request + 1]
        joined += len(later)
    assert sum(run.length >= 0 for run in table) == len(lengths) + 2 * joined


@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize("share", [3, 4, 11, 16, 33, 132])
def test_one_long_request_fills_the_processors_once(share, mixes):
    split = choose_split(1, 1 << 20, share, 1, False, mixes)
    entries = 2 * split.later_pieces + 1
    halves = choose_halves(entries, 1, share, split.span, mixes)
    blocks = entries + (entries - halves.first) * (split.first_span > halves.longest_unhalved)
    assert share - (not mixes) <= blocks <= share
