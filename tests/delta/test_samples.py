"""The made-up calls on which the Hopper kernels are checked, on a Triton that has never run them."""

import pytest
import torch

import plait
from plait.core.trial import variant_of
from plait.delta import samples, values
from plait.delta.eager import commit, decode, verify
from tests.delta import cases, draft_cases
from tests.delta.cases import decode_case, fused, with_ring

CASES = {
    "plain": lambda: decode_case("gdn", 1, dtype=torch.float16) | {"slots": None, "normalize_qk": False},
    "fused": lambda: fused(decode_case("kda softplus", 1, heads=cases.Heads(3, 3, 24, 40))) | {"pad_slot": 0},
    "ring": lambda: with_ring(fused(decode_case("kda bounded", 1, heads=cases.GROUPED)), 16, [0]),
    "ring by request": lambda: with_ring(decode_case("gdn softplus", 1), 2, [0], per_request=True),
}


@pytest.mark.parametrize("name", CASES)
def test_samples_are_valid_calls_of_the_same_variant(name, monkeypatch):
    calls = []
    monkeypatch.setattr("plait.delta.ops._DECODE", calls.append)
    plait.delta_decode(**CASES[name]())
    (call,), random_state = calls, torch.get_rng_state()
    made = list(samples.decodes_like(call))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [len(sample.q) for sample in made] == [2, 160]
    for sample in made:
        assert variant_of(sample._replace(pad_slot=call.pad_slot)) == variant_of(call)
        values.check_decode(sample)
        before = cases.cloned(sample)
        decode.launch(sample)
        assert all(x.isfinite().all() for x in sample if torch.is_tensor(x))
        flushed = (sample.state != before.state).flatten(1).any(1)
        assert flushed.any()
        assert flushed.all() == (call.ring_d is None)


@pytest.mark.parametrize(
    ("name", "op", "like", "check", "backend", "written"),
    [
        ("delta_verify", "speculation._VERIFY", samples.verifies_like, values.check_verify, verify, "out"),
        ("delta_commit", "speculation._COMMIT", samples.commits_like, values.check_commit, commit, "state"),
        ("replay_flush", "replay._FLUSH", samples.commits_like, values.check_commit, commit, "state"),
    ],
    ids=["verify", "commit", "flush"],
)
def test_so_are_those_of_drafts_and_flushes(name, op, like, check, backend, written, monkeypatch):
    function, case = draft_cases.typical(name)
    calls = []
    monkeypatch.setattr(f"plait.delta.{op}", calls.append)
    function(**{key: value for key, value in case.items() if "snapshots" not in key})
    (sample,) = like(*calls)
    assert variant_of(sample) == variant_of(*calls)
    check(sample)
    before = getattr(sample, written).clone()
    backend.launch(sample)
    assert all(x.isfinite().all() for x in sample if torch.is_tensor(x))
    assert not torch.equal(getattr(sample, written), before)
