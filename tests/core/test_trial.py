"""On a Triton that has never run the Hopper kernels, each variant is first checked against the portable kernel."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

import plait
from plait.core import op
from plait.core.op import record_choices
from plait.core.rehearsing import Rehearsal, rehearsing
from plait.delta import ops, replay, speculation
from plait.delta.eager import prefill as eager
from tests.delta import cases, draft_cases
from tests.delta.cases import SQUARE, check, cloned, prefill_case, tokens, with_outputs
from tests.support import ON_HOPPER


@pytest.fixture(autouse=True)
def new_triton(monkeypatch):
    monkeypatch.delenv("PLAIT_BACKEND", raising=False)
    monkeypatch.setattr("plait.core.trial.TESTED_TRITON", ())
    monkeypatch.setattr(ops._PREFILL, "_verdicts", {})
    op._warn_once.cache_clear()


@pytest.fixture
def kernel(monkeypatch):
    """The launch of a made-up Hopper kernel. It and the portable one are the torch backend, on any device."""
    launch = mock.Mock(side_effect=eager.launch)
    monkeypatch.setattr(op, "why_not_hopper", lambda device: None)
    monkeypatch.setitem(vars(ops._PREFILL), "_hopper", SimpleNamespace(launch=launch, why_not=lambda call: None))
    monkeypatch.setitem(vars(ops._PREFILL), "_portable", SimpleNamespace(launch=eager.launch))
    return launch


def checked_choice(case=None):
    with record_choices() as choices:
        check(plait.delta_prefill, case or prefill_case("gdn", [9]))
    return choices[0]


def test_a_tested_triton_needs_no_trial(kernel, monkeypatch):
    monkeypatch.setattr("plait.core.trial.TESTED_TRITON", (".".join(triton.__version__.split(".")[:2]),))
    assert checked_choice().backend == "hopper"
    assert kernel.call_count == 1


def test_each_variant_is_tried_once(kernel):
    for rule, lengths, launches in (("gdn", [9], 3), ("gdn", [70, 3], 1), ("kda bounded", [9], 3)):
        kernel.reset_mock()
        assert checked_choice(prefill_case(rule, lengths)).backend == "hopper"
        assert kernel.call_count == launches


@pytest.mark.parametrize(
    "build",
    [
        lambda: tokens("kda", 2, 5, dtype=torch.float16) | {"compute_padding": True},
        lambda: with_outputs(prefill_case("kda softplus", [9, 2]), [0, -1]) | {"pad_slot": 0, "scale": 0.0},
    ],
    ids=["dense", "every tensor"],
)
def test_the_trial_has_the_calls_options_and_leaves_the_random_numbers(kernel, build):
    case = build()
    random_state = torch.get_rng_state()
    assert checked_choice(case).backend == "hopper"
    assert torch.equal(torch.get_rng_state(), random_state)
    ((sample,), _), _, ((call,), _) = kernel.call_args_list
    assert op.variant_of(sample._replace(scale=call.scale, pad_slot=call.pad_slot)) == op.variant_of(call)


@pytest.mark.parametrize("factor", [1.05, float("nan")])
@pytest.mark.parametrize("name", ["out", "state", "snapshot_states"])
def test_a_wrong_kernel_never_sees_the_callers_tensors(kernel, name, factor):
    def wrong(call):
        eager.launch(call)
        getattr(call, name).mul_(factor)

    kernel.side_effect, case = wrong, with_outputs(prefill_case("gdn", [9]), [0])
    with pytest.warns(plait.FallbackWarning, match=f"the kernel's {name} differs") as warnings:
        choices = [checked_choice(cloned(case)) for _ in range(2)]
    assert all(triton.__version__ in choice.passed_over["hopper"] for choice in choices)
    assert len(warnings) == kernel.call_count == 1
    with plait.use_backend("hopper"), pytest.raises(plait.BackendError, match="differs from triton's"):
        plait.delta_prefill(**case)


def test_a_failure_to_compile_is_a_reason(kernel):
    kernel.side_effect = ValueError("at 1:0:\n    helper()\n    ^")
    kernel.side_effect.__cause__ = RuntimeError("at 3:4:\n    gl.barrier()\nno such builtin")
    with pytest.warns(plait.FallbackWarning):
        assert "(RuntimeError: no such builtin)" in checked_choice().passed_over["hopper"]


def test_running_out_of_memory_is_not_held_against_the_kernel(kernel):
    kernel.side_effect = torch.OutOfMemoryError
    with pytest.raises(torch.OutOfMemoryError):
        checked_choice()
    kernel.side_effect = eager.launch
    assert checked_choice().backend == "hopper"


def test_no_trial_starts_during_a_capture(kernel, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(plait.FallbackWarning, match="before it is captured"):
        patch.setattr(op, "_is_capturing", lambda device: True)
        assert checked_choice().backend != "hopper"
    assert kernel.call_count == 0
    assert checked_choice().backend == "hopper"


def rehearsed(times):
    rehearsal = Rehearsal(note=mock.Mock())
    with rehearsing(rehearsal), record_choices() as choices:
        for _ in range(times):
            plait.delta_prefill(**prefill_case("gdn", [9]))
    return list(rehearsal.trials.values()), {choice.backend for choice in choices}


def test_a_rehearsal_leaves_the_verdict_until_kernels_really_run(kernel):
    kernel.side_effect = lambda call: call.out.fill_(torch.nan)  # as a kernel that was only noted may leave it
    (trial,), backends = rehearsed(2)
    assert (backends, ops._PREFILL._verdicts) == ({"hopper"}, {})
    kernel.side_effect = eager.launch
    trial()
    assert list(ops._PREFILL._verdicts.values()) == [None]
    assert rehearsed(1) == ([], {"hopper"})


def test_a_kernel_that_fails_in_a_rehearsal_is_passed_over_at_once(kernel):
    kernel.side_effect = TypeError("a descriptor has changed")
    with pytest.warns(plait.FallbackWarning, match="a descriptor has changed"):
        trials, backends = rehearsed(1)
    assert not trials
    assert "hopper" not in backends


@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("rule", ["gdn", "kda bounded"])
def test_the_real_hopper_kernel_passes(rule):
    choice = checked_choice(with_outputs(prefill_case(rule, [70, 9], heads=SQUARE), [1, -1]))
    assert (choice.backend, choice.passed_over) == ("hopper", {})
    assert list(ops._PREFILL._verdicts.values()) == [None]


@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
@pytest.mark.parametrize("name", ["delta_decode", "delta_verify", "delta_commit", "replay_flush"])
def test_so_do_those_of_decoding(name, monkeypatch):
    tried = next(x for x in (ops._DECODE, speculation._VERIFY, speculation._COMMIT, replay._FLUSH) if x.name == name)
    monkeypatch.setattr(tried, "_verdicts", {})
    monkeypatch.setattr(cases, "USUAL", SQUARE)
    if name == "delta_decode":
        check(plait.delta_decode, cases.with_ring(cases.fused(cases.decode_case("kda bounded", 2)), 4, [1, 3]))
    else:
        draft_cases.check_any(*draft_cases.typical(name))
    assert list(tried._verdicts.values()) == [None]
