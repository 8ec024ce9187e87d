"""The made-up calls on which the Hopper kernels are checked, on a Triton that has never run them."""

import pytest
import torch

import plait
from plait.core.trial import variant_of
from plait.softmax import eager, indices, ops, samples
from tests.softmax import cases
from tests.support import ON_HOPPER, ints

CASES = {
    "dense": lambda: cases.dense(3, 5, 9) | {"seqused_q": ints([1, 2, 3]), "first_key": ints([0, 1, 2])},
    "packed": lambda: cases.packed([3], [4], dtype=torch.float16) | cases.every_option() | {"chunk": 100},
    "fp8 pages": lambda: cases.in_fp8(cases.decode([30], dim=128, page_size=528)),
    "latent": lambda: cases.latent([1], [70], heads=2),
}


def call_of(case, monkeypatch):
    calls = []
    with monkeypatch.context() as patch:
        patch.setattr("plait.softmax.ops._ATTENTION", calls.append)
        cases.run(case)
    return calls[0]


@pytest.mark.parametrize("name", CASES)
def test_samples_are_valid_calls_of_the_same_variant(name, monkeypatch):
    call, random_state = call_of(CASES[name](), monkeypatch), torch.get_rng_state()
    made = list(samples.attentions_like(call))
    assert torch.equal(torch.get_rng_state(), random_state)
    assert len(made) == 3
    for sample in made:
        assert variant_of(sample._replace(scale=call.scale)) == variant_of(call)
        indices.check_attention(sample)
        sample.out.fill_(torch.nan)
        eager.attention(sample)
        assert sample.out.isfinite().all()
        assert sample.lse.isfinite().all()


def test_each_head_size_and_page_size_has_its_own_verdict(monkeypatch):
    layouts = {}, {"dim": 128}, {"page_size": 64}, {"heads": 6}
    assert (
        len({variant_of(call_of(cases.decode([30], **layout) | {"scale": 1.0}, monkeypatch)) for layout in layouts})
        == 4
    )


@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
def test_the_kernels_pass_their_trial(monkeypatch):
    monkeypatch.setattr("plait.core.op.untested_triton", lambda: "9.9")
    monkeypatch.setattr(ops._ATTENTION, "_verdicts", {})
    with plait.use_backend("hopper"):
        cases.check(CASES["fp8 pages"]())
    assert list(ops._ATTENTION._verdicts.values()) == [None]
