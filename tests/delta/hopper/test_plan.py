"""How a batch is cut into runs. The plan is plain Triton, so this needs no GPU."""

from itertools import accumulate
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import plait
from plait.delta.calls import PrefillCall
from plait.delta.hopper.join import allocate_pieces
from plait.delta.hopper.plan import CARRIES, Run
from plait.delta.hopper.prefill import make_plan
from plait.delta.hopper.split import choose_split, paired_entries
from tests.support import DEVICE, boundaries


@pytest.fixture(autouse=True, scope="module")
def splitting_allowed():
    with plait.batch_invariant(False):
        yield


def planned(lengths, split, share=0):
    v = torch.empty(1, 1, 1, 128, device=DEVICE).expand(1, sum(lengths), 1, 128)
    call = PrefillCall(*[None] * len(PrefillCall._fields))._replace(
        q=v, v=v, cu_seqlens=boundaries(lengths), pad_slot=-1, compute_padding=False, update_state=True
    )
    # The programs that fill rows have nothing to do here, and would take the interpreter long.
    with mock.patch("plait.delta.hopper.prefill.count_tiles", return_value=0):
        table, _ = make_plan(call, v, len(lengths), split, rerun=False, share=share)
    return [Run(*entry) for entry in table.tolist()]


def blocks_of(lengths, share, mixes, group=1):
    """(tokens, blocks) of each run."""
    split = choose_split(1, sum(lengths), len(lengths), share, group, False, mixes)
    table = planned(lengths, split, share * mixes)
    paired = paired_entries(len(table), len(lengths), share, mixes)
    halved = [entry in paired and (run.halved or len(paired) == len(table)) for entry, run in enumerate(table)]
    return [(run.length, 1 + two) for run, two in zip(table, halved, strict=True) if run.length >= 0]


@given(st.lists(st.integers(1, 2500), min_size=1, max_size=3), st.integers(3, 16), st.booleans())
def test_pieces_cover_each_request_in_order(lengths, share, mixes):
    split = choose_split(1, sum(lengths), len(lengths), share, 1, False, mixes)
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
    blocks = blocks_of([1 << 20], share, mixes)
    assert share - (not mixes) <= sum(count for _, count in blocks) <= share


def test_pieces_that_could_not_be_short_enough_are_fewer_and_halved():
    # Five pieces of the least length would have nine runs, in whole blocks on 9 of 16 processors.
    assert blocks_of([8192], 16, True, group=4) == [(2048, 2)] * 7
    assert [count for _, count in blocks_of([8192], 16, False, group=4)] == [1] * 9


@pytest.mark.parametrize(
    ("lengths", "halved"),
    [
        ([1300, 547, 2048, 963, 271, 3063], [3063]),
        ([2137, *[1] * 63], [1344]),
        ([2000, 2000, 5], [2000, 2000]),
        ([1000, 1000, 1000], [1000]),
        ([1000] * 4, []),
        ([2400, 2400, 2300, 1092], []),
        ([1000, *[300] * 20], []),
    ],
    ids=["one stands out", "first piece", "two", "one spare processor", "even", "would displace one", "enough others"],
)
def test_which_runs_of_a_batch_get_two_blocks(lengths, halved):
    assert [length for length, count in blocks_of(lengths, 4, True) if count == 2] == halved


def test_a_kernel_that_cannot_mix_halves_all_runs_or_none():
    assert blocks_of([700, 5], 4, False) == [(700, 2), (5, 2)]
    assert blocks_of([700, 5, 5], 4, False) == [(700, 1), (5, 1), (5, 1)]


@pytest.mark.parametrize("rerun", [False, True])
@pytest.mark.parametrize("mixes", [False, True])
@pytest.mark.parametrize(("key_heads", "heads"), [(1, 1), (1, 2), (2, 8), (1, 16), (12, 12), (16, 32)])
def test_pieces_take_less_memory_than_q_k_and_v(key_heads, heads, mixes, rerun):
    for tokens in (int(512 * 1.1**step) for step in range(64)):
        split = choose_split(1, tokens, 1, 132 // heads, heads // key_heads, rerun, mixes)
        v = torch.empty(1, tokens, heads, 128, dtype=torch.bfloat16, device="meta")
        carries, readouts, reaches = allocate_pieces(v, split.later_pieces, split.span, corrected=not rerun)
        scratch = carries.base.nbytes + readouts.base.nbytes + reaches.nbytes
        assert scratch < v.nbytes * (1 + 2 * key_heads / heads)
    assert split.later_pieces > 0
