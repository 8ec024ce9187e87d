"""How a batch is cut into runs. The plan is plain Triton, so this needs no GPU."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait.delta.calls import PrefillCall
from plait.delta.hopper.join import allocate_pieces
from plait.delta.hopper.plan import CARRIES, Run
from plait.delta.hopper.prefill import make_plan
from plait.delta.hopper.split import choose_halves, choose_split, may_mix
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


@pytest.mark.parametrize(
    ("requests", "tokens", "per_channel", "mixed"),
    [(1, 8192, False, True), (1, 1 << 17, False, False), (1, 8192, True, False), (3, 8192, False, False)],
    ids=["one prompt", "very long", "kda", "many requests"],
)
def test_which_batches_mix_half_and_whole_blocks(requests, tokens, per_channel, mixed):
    share = 4
    mixes = may_mix(requests, tokens, share, per_channel)
    split = choose_split(1, tokens, share, 2, False, mixes)
    entries = 2 * split.later_pieces + requests
    assert (0 < choose_halves(entries, requests, share, split.span, mixes).first < entries) == mixed
    assert (split.first_span > split.span) == mixed


@pytest.mark.parametrize("rerun", [False, True])
@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize(("key_heads", "heads"), [(1, 1), (1, 2), (2, 8), (1, 16), (12, 12), (16, 32)])
def test_pieces_take_less_memory_than_q_k_and_v(key_heads, heads, mixes, rerun):
    for tokens in (int(512 * 1.1**step) for step in range(64)):
        split = choose_split(1, tokens, 132 // heads, heads // key_heads, rerun, mixes)
        v = torch.empty(1, tokens, heads, 128, dtype=torch.bfloat16, device="meta")
        carries, readouts, reaches = allocate_pieces(v, split.later_pieces, split.span, corrected=not rerun)
        scratch = carries.base.nbytes + readouts.base.nbytes + reaches.nbytes
        assert scratch < v.nbytes * (1 + 2 * key_heads / heads)
    assert split.later_pieces > 0
