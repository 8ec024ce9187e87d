"""Importing SGLang patches PyTorch and Transformers, so the tests in check_*.py get a process of their own."""

import logging
import subprocess
import sys
from pathlib import Path

import pytest

from plait.hosts import sglang as plugin
from tests.hosts.sglang.peers import ROOT, needs_peers


@needs_peers
def test_inside_sglang():
    checks = sorted(Path(__file__).parent.glob("check_*.py"))
    options = "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "-p", "tests.hosts.sglang.host"
    process = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *checks], cwd=ROOT, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr + process.stdout


@pytest.mark.parametrize("switch", [None, "", "0", "true"])
def test_when_off_it_imports_nothing(switch, monkeypatch, caplog):
    monkeypatch.delenv("PLAIT_SGLANG", raising=False)
    if switch is not None:
        monkeypatch.setenv("PLAIT_SGLANG", switch)
    before = set(sys.modules)
    plugin._activate()
    assert set(sys.modules) == before
    error = ("plait.hosts.sglang", logging.ERROR, "plait is off: PLAIT_SGLANG is 'true', but must be 1, force or 0")
    assert caplog.record_tuples == [error] * (switch == "true")
