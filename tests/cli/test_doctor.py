import torch

from tests.support import DEVICE


def test_doctor_gives_each_op_a_backend_and_a_reason(run, native_ops):
    outcome = run("doctor")
    assert outcome.status == 0
    assert torch.__version__ in outcome.out
    for op in native_ops:
        (row,) = outcome.rows(op)
        assert row[1:4] == ["triton" if DEVICE == "cuda" else "torch", "not", "hopper:"]
    if DEVICE == "cpu":
        assert outcome.out.count("not triton: the tensors are on cpu") == len(native_ops)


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
