import torch

from tests.support import DEVICE, ON_HOPPER


def test_doctor_gives_each_op_a_backend_and_a_reason(run, native_ops, hopper_ops):
    outcome = run("doctor")
    assert outcome.status == 0
    assert torch.__version__ in outcome.out
    ops = [*native_ops, "residual_score", "residual_premix"]
    for op in ops:
        (row,) = outcome.rows(op)
        if op in hopper_ops:
            assert row[1:] == ["hopper", "the", "best"]
        elif DEVICE == "cuda":
            assert row[1:4] == ["triton", "not", "hopper:"]
        else:
            assert " ".join(row[1:]) == "torch PyTorch sees no GPU"
    assert ("cannot" in outcome.rows("Hopper")[0]) != ON_HOPPER
    assert outcome.rows("SGLang")


def test_doctor_shows_and_follows_the_settings(run, monkeypatch):
    monkeypatch.setenv("PLAIT_BACKEND", "torch")
    outcome = run("doctor")
    assert "PLAIT_BACKEND=torch" in outcome.out
    assert outcome.rows("attention") == [["attention", "torch", "asked", "for"]]


def test_doctor_fails_when_the_forced_backend_cannot_run(run, monkeypatch):
    monkeypatch.setenv("PLAIT_BACKEND", "hopper")
    outcome = run("doctor")
    outcome.assert_fails_with("gated_norm")
    assert "the hopper backend was asked for" in " ".join(outcome.rows("gated_norm")[0])


def test_doctor_says_that_an_untested_triton_is_checked(run, monkeypatch):
    monkeypatch.setenv("PLAIT_BACKEND", "torch")
    monkeypatch.setattr("plait.cli.doctor.why_not_hopper", lambda device: None)
    monkeypatch.setattr("plait.core.trial.TESTED_TRITON", ())
    assert run("doctor").rows("Hopper")[0][2:5] == ["untested", "on", "Triton"]
