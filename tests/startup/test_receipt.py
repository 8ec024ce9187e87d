import json
import os
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import plait
from plait.bench.model.configs import QWEN_35B
from plait.startup import receipt
from plait.startup.receipt import Receipt
from plait.startup.warmup import fill_cache
from tests.processes import python
from tests.startup.tasks import SERVING, TASK, on_gpu

FILES = "kernel/norm.cubin", "kernel/__grp__norm.json", "launcher/launch.so"


def on_disk(task=TASK):
    return Receipt(task).kernels_on_disk()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Holds one kernel and its receipt."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    for name in FILES:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("built")
    with on_gpu():
        Receipt(TASK).write([SimpleNamespace(metadata_group={"norm.cubin": str(tmp_path / FILES[0])})])
        assert on_disk() == 1
        yield tmp_path


def test_the_command_rehearses_only_when_something_is_missing(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    assert json.loads(python("-m", "tests.startup.refilling", SGLANG_CACHE_DIR=str(tmp_path)).stdout) == {
        "empty": [2, 2, True],
        "full": [2, 0, False],
        "a kernel gone": [2, 1, True],
        "mended": [2, 0, False],
        "receipt gone": [2, 0, True],
    }
    assert len(list(tmp_path.glob("triton/*/plait-warmup.json"))) == 1


@pytest.mark.gpu
def test_what_the_command_calls_ready_is_on_disk(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN_35B))
    cache, command = {"TRITON_CACHE_DIR": str(tmp_path / "cache")}, ("-m", "plait", "warmup", str(tmp_path))
    kernels = python(*command, **cache).stdout.split()[0]
    program = "import sys, plait.cli, plait.startup.warmup as w; w._load = None; sys.exit(plait.cli.main())"
    assert f"0 compiled, {kernels} cached" in python("-c", program, *command[2:], **cache).stdout
    program = "import sys, plait; done = plait.warmup(sys.argv[1]); print(done.kernels, done.compiled)"
    assert python("-c", program, str(tmp_path), **cache).stdout.split() == [kernels, "0"]


CHANGES = {
    "gpu": lambda: on_gpu(name="A100", major=8),
    "part of a gpu": lambda: on_gpu(multi_processor_count=60),
    "torch": lambda: mock.patch("torch.__version__", "0"),
    "triton": lambda: mock.patch("triton.__version__", "0"),
    "build of triton": lambda: mock.patch("triton._C.libtriton.__file__", __file__),
    "python": lambda: mock.patch("sys.version", "0"),
    "host's version": lambda: mock.patch("importlib.metadata.version", return_value="0"),
    **{
        name: lambda name=name: mock.patch.dict(os.environ, {name: "1"})
        for name in ("PLAIT_BATCH_INVARIANT", "TRITON_DEBUG", "PTXAS_OPTIONS", "DISABLE_LLVM_OPT")
    },
}


@pytest.mark.parametrize("change", CHANGES)
def test_it_does_not_hold_where_kernels_could_differ(change, cache):
    with CHANGES[change]():
        assert on_disk() == 0


@pytest.mark.parametrize(
    "other",
    [{"host": "native"}, {"model": TASK.model.sharded(2)}, {"serving": replace(SERVING, ring=16)}],
    ids=lambda other: next(iter(other)),
)
def test_it_does_not_hold_for_another_task(other, cache):
    assert on_disk(replace(TASK, **other)) == 0


def test_it_follows_plaits_source_and_not_its_place(cache, monkeypatch):
    monkeypatch.setattr(receipt, "_SOURCE", shutil.copytree(receipt._SOURCE, cache / "copy"))
    assert on_disk() == 1
    (cache / "copy/delta/portable/norm.py").write_text("edited")
    assert on_disk() == 0


def test_it_holds_for_other_jobs_and_another_gpu_of_the_kind(cache):
    assert on_disk(replace(TASK, jobs=7, device=torch.device("cuda", 1))) == 1


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 2)], ids=["removed", "cut"])
@pytest.mark.parametrize("name", FILES)
def test_it_does_not_hold_without_every_file(name, damage, cache):
    damage(cache / name)
    assert on_disk() == 0


@pytest.mark.parametrize("text", [b"", b"\xff", b"[]", b"{}", b'{"files": [1]}', b'{"files": [], "kernels": null}'])
def test_a_damaged_one_is_ignored(text, cache):
    next(cache.glob("*/plait-warmup.json")).write_bytes(text)
    assert on_disk() == 0


def test_a_cache_that_cannot_be_written_gets_none(cache, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache / FILES[0]))
    Receipt(TASK).write([SimpleNamespace(metadata_group={})])
    assert on_disk() == 0


def test_without_triton_the_command_still_says_why(cache, monkeypatch):
    monkeypatch.delenv("PLAIT_BACKEND", raising=False)
    monkeypatch.setitem(sys.modules, "plait.startup.receipt", None)
    monkeypatch.setattr("plait.startup.warmup.why_not_triton", lambda device: "Triton does not import")
    with pytest.raises(plait.BackendError, match="Triton does not import"):
        fill_cache(TASK)
