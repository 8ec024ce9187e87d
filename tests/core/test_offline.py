"""The kernels compile for GPUs that are not here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.offline import TARGETS

ROOT = Path(__file__).parents[2]


def offline(*arguments):
    """In a process of its own, since this one's Triton may be the interpreter."""
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.core.offline", *arguments]
    process = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_within_shared_memory(target):
    used = offline(target)
    sources = (path.read_text() for path in ROOT.glob("src/plait/*/portable/*.py"))
    kernels = {name for source in sources for name in re.findall(r"^@kernel\ndef (\w+)", source, re.MULTILINE)}
    assert {name for case in used.values() for name in case} >= kernels != set()
    assert 0 < max(size for case in used.values() for size in case.values()) <= TARGETS[target][1]


def test_new_lengths_and_batch_sizes_compile_nothing():
    report = offline("sm90", "--warm-up")
    assert report["launches"] > 32
    assert report["new"] == []
