from typing import NamedTuple

import pytest

import plait
from plait.cli import main
from tests.support import ON_HOPPER


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def rows(self, first_word):
        return [line.split() for line in self.out.splitlines() if line.split()[:1] == [first_word]]

    def assert_fails_with(self, phrase):
        assert self.status != 0
        assert "Traceback" not in self.err
        last_line = self.err.splitlines()[-1]
        assert last_line.startswith("plait: error: ")
        assert phrase in last_line


@pytest.fixture
def run(capsys, monkeypatch):
    """Runs a command line in this process."""
    monkeypatch.setenv("COLUMNS", "200")
    for name in ("PLAIT_BACKEND", "PLAIT_TRACEBACK", "FORCE_COLOR"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments):
        capsys.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def hopper_ops():
    delta = "delta_prefill", "delta_decode", "delta_verify", "delta_commit", "replay_flush"
    return ("attention", "paged_attention", "attn_residual", *delta) if ON_HOPPER else ()


@pytest.fixture
def native_ops():
    settings = "use_backend", "batch_invariant", "warmup"
    return [name for name in plait.__all__ if name.islower() and name not in settings]
