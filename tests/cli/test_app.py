import subprocess
import sys

import pytest

import plait


def test_help_lists_the_commands_and_imports_nothing_slow():
    process = subprocess.run([sys.executable, "-X", "importtime", "-m", "plait"], capture_output=True, text=True)
    assert process.returncode == 0
    assert all(command in process.stdout for command in ("demo", "generate", "doctor", "bench"))
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"transformers", "matplotlib", "triton"}


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["dmeo"], "dmeo"),
        (["demo", "--fast"], "--fast"),
        (["generate"], "MODEL"),
        (["generate", "folder", "hello", "--max-new-tokens", "0"], "--max-new-tokens"),
    ],
)
def test_a_usage_error_is_one_line_and_status_2(run, arguments, phrase):
    outcome = run(*arguments)
    outcome.assert_fails_with(phrase)
    assert (outcome.status, outcome.err.count("\n")) == (2, 1)


def test_an_unknown_backend_is_one_line(run, monkeypatch):
    monkeypatch.setenv("PLAIT_BACKEND", "cuda")
    run("demo").assert_fails_with("PLAIT_BACKEND names the backend 'cuda'")


def test_an_unexpected_error_has_a_traceback_only_on_request(run, monkeypatch):
    def explode(*arguments, **keywords):
        raise KeyError("boom")

    monkeypatch.setattr(plait, "causal_conv", explode)
    run("demo").assert_fails_with("KeyError: 'boom'")
    monkeypatch.setenv("PLAIT_TRACEBACK", "1")
    with pytest.raises(KeyError):
        run("demo")
