"""The kernels compile for GPUs that are not here."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.core.offline import TARGETS
from tests.support import needs_package_index

ROOT = Path(__file__).parents[2]


def offline(*arguments, **overrides):
    """In a process of its own, since this one's Triton may be the interpreter."""
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.core.offline", *arguments]
    process = subprocess.run(command, cwd=ROOT, env=settings | overrides, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def check_compiles(target, **overrides):
    used = offline(target, **overrides)
    sources = (path.read_text() for path in ROOT.glob("src/plait/*/portable/*.py"))
    kernels = {name for source in sources for name in re.findall(r"^@kernel\ndef (\w+)", source, re.MULTILINE)}
    assert {name for case in used.values() for name in case} >= kernels != set()
    assert 0 < max(kernel["shared"] for case in used.values() for kernel in case.values()) <= TARGETS[target][1]
    for label in ("paged prefill", "paged decode", "decode 128"):
        assert used[label]["flash_kernel"]["narrow loads"] < 8, f"{label} loads its keys one element at a time"


@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_compiles_within_shared_memory(target):
    check_compiles(target)


@needs_package_index
@pytest.mark.parametrize("requirement", ["triton==3.8.*", "triton"], ids=["3.8", "newest"])
def test_later_versions_of_triton_compile_them_too(requirement, tmp_path):
    subprocess.run([sys.executable, "-m", "pip", "install", "--no-deps", "--target", tmp_path, requirement], check=True)
    check_compiles("sm90", PYTHONPATH=str(tmp_path))


def test_new_lengths_and_batch_sizes_compile_nothing():
    report = offline("sm90", "--warm-up")
    assert report["launches"] > 32
    assert report["new"] == []
