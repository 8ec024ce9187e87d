import math

import pytest
import torch

import plait
from plait.cli.demo import engine, mixers
from plait.cli.demo.memory import Memory
from plait.cli.demo.probes import relative_error
from plait.cli.demo.stacks import Qwen, SpeculativeQwen
from tests.support import DEVICE


@pytest.fixture
def light_traffic(monkeypatch):
    monkeypatch.setattr(engine, "TRAFFIC", [(0, 7, 6), (1, 3, 3)])
    monkeypatch.setattr(engine, "SPECULATIVE_TRAFFIC", [(0, 2, 8), (1, 1, 2), (2, 1, 2)])
    monkeypatch.setattr(engine, "PREFILL_PIECE", 4)


def test_the_demo_runs_every_native_op_and_matches(run, native_ops, hopper_ops):
    outcome = run("demo")
    assert (outcome.status, outcome.err) == (0, "")
    usual = "triton" if DEVICE == "cuda" else "torch"
    hopper_ops = set(hopper_ops) - {"attn_residual"}  # the demo's rows are too short for that kernel
    for op in [*native_ops, "delta_decode+ring"]:
        assert outcome.rows(op), op
        for _, backend, *_, error, verdict in outcome.rows(op):
            assert (backend, verdict) == ("hopper" if op.removesuffix("+ring") in hopper_ops else usual, "ok")
            assert float(error) < 1e-2
    assert "All match" in outcome.out


def test_requests_overlap_wait_and_reuse_slots_and_pages():
    requests = engine.serve(Qwen(torch.device(DEVICE)), plait)
    pages = [page for request in requests for page in request.pages]
    assert len(set(pages)) < len(pages)
    assert len({request.slot for request in requests}) < len(requests)
    assert any(request.steps[0] > request.arrival for request in requests)
    assert set(requests[0].steps) & set(requests[2].steps)
    assert len({request.steps[-1] for request in requests}) > 3


def test_speculation_accepts_every_count_on_both_branches_and_reuses_a_prefix(monkeypatch):
    commit, lasts = plait.delta_commit, set()

    def noted(state, drafts, last, **keywords):
        lasts.update(last.tolist())
        commit(state, drafts, last, **keywords)

    monkeypatch.setattr(plait, "delta_commit", noted)
    requests = engine.serve(SpeculativeQwen(torch.device(DEVICE)), plait)
    assert {count for request in requests for count in request.accepted} == {0, 1, 2, 3, 4}
    assert lasts & {1, 3, 5}
    assert lasts & {2, 4, 6}
    assert requests[engine.FORK].cached > requests[0].prompt_length
    assert len({request.slot for request in requests}) < len(requests)


def do_nothing(op):
    return lambda *arguments, **keywords: None


def see_a_chain(op):
    return lambda *arguments, parents, **keywords: op(
        *arguments, parents=torch.arange(-1, parents.shape[1] - 1, device=DEVICE).expand_as(parents), **keywords
    )


def skew_output(op):
    return lambda *arguments, **keywords: op(*arguments, **keywords) * 1.03


def forget_state(op):
    return lambda *arguments, **keywords: op(*arguments[:-1], arguments[-1].clone(), **keywords)


def read_dirty_slots(op):
    return lambda *arguments, has_state=None, **keywords: op(*arguments, **keywords)


def drop_first_part(op):
    return lambda outs, lses: op(outs[1:], lses[1:])


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        ("gated_norm", skew_output),
        ("attn_residual", skew_output),
        ("delta_decode", forget_state),
        ("delta_verify", see_a_chain),
        ("delta_commit", do_nothing),
        ("replay_flush", do_nothing),
        ("replay_advance", do_nothing),
        ("causal_conv", read_dirty_slots),
        ("merge_attention", drop_first_part),
    ],
)
def test_a_broken_op_fails_the_demo(run, light_traffic, monkeypatch, op, fault):
    monkeypatch.setattr(plait, op, fault(getattr(plait, op)))
    outcome = run("demo")
    outcome.assert_fails_with(op)
    assert outcome.rows(op)[0][-1] == "MISMATCH"


def test_a_serving_fault_that_no_single_call_shows_fails_the_demo(run, light_traffic, monkeypatch):
    delta = mixers.Prefill.delta

    def forget_the_convolution(self, layer, *inputs):
        self._memory.conv[layer].state[self._batch.slots] = 0
        return delta(self, layer, *inputs)

    monkeypatch.setattr(mixers.Prefill, "delta", forget_the_convolution)
    run("demo").assert_fails_with("in Qwen (request 0) and Kimi (request 0)")


def test_copying_a_slot_without_a_flush_fails_the_demo(run, light_traffic, monkeypatch):
    copy = Memory.copy

    def without_flush(self, *places):
        with monkeypatch.context() as patch:
            patch.setattr(self, "ring", {})
            patch.setattr(self, "reset", lambda slot: None)
            copy(self, *places)

    monkeypatch.setattr(Memory, "copy", without_flush)
    run("demo").assert_fails_with("in SpeculativeQwen (request 2)")


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([1.0, math.nan, -math.inf], [1.0, math.nan, -math.inf], 0),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.nan], math.inf),
        ([math.inf], [-math.inf], math.inf),
        ([1.0], [0.0], math.inf),
        ([126], [127], math.inf),
    ],
)
def test_no_nan_slips_through_the_error_measure(actual, expected, error):
    assert relative_error(torch.tensor(actual), torch.tensor(expected)) == pytest.approx(error)
