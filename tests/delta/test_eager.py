"""The torch backend works through a large batch in groups."""

import pytest

import plait
from tests.delta import cases, draft_cases


@pytest.mark.parametrize("elements", [1, 400, 4000, 17_000])  # groups of one, then of two for each op in turn
def test_batch_split_into_groups(elements, monkeypatch):
    monkeypatch.setattr("plait.delta.eager.batches._GROUP_ELEMENTS", elements)
    prefill = cases.with_outputs(cases.prefill_case("kda", [3, 130, 0, 64, 70]), [-1, 2, 0, 1, 0])
    with plait.use_backend("torch"):
        cases.check(plait.delta_prefill, prefill)
        cases.check(plait.delta_decode, cases.with_ring(cases.decode_case("gdn", 5), 4, [0, 3, 3, 1, 2]))
        verify = draft_cases.with_everything(draft_cases.verify_case("kda bounded"))
        draft_cases.check_verify(draft_cases.pack(verify, [2, 5, 4]))
        draft_cases.check_effects(plait.delta_commit, draft_cases.commit_case(verify, [4, -1, 2]))
        cases.check(plait.causal_conv, cases.conv_case([1, 1, 9, 1]))
