"""A repeated call goes straight to its launches, and does what the ordinary path would."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton

import plait
from plait.core.op import record_choices
from tests.composition import assert_same, copied, effects
from tests.support import ON_HOPPER, boundaries, ints, randn

on_nvidia = pytest.mark.skipif(torch.version.hip is not None, reason="only NVIDIA's kernels get shortcuts")


def test_on_the_stand_in_driver():
    """In a process of its own, since this one's Triton may be the interpreter."""
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("TRITON_INTERPRET", "PLAIT"))}
    command = [sys.executable, "-m", "pytest", "--noconftest", "-q", "tests/core/offline_shortcuts.py"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], env=settings, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr


def test_plait_runs_without_the_private_parts_of_pytorch():
    program = """
import torch
del torch._C._dynamo.guards.TensorGuards
import plait
x = torch.ones(2, 4)
assert all(plait.gated_norm(x, x, x[0]).isfinite().all() for _ in range(3))
"""
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PLAIT_BACKEND": "torch"}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True)


def inputs(rows):
    return {
        "mixed": randn(rows, 8, 128),
        "g": -randn(rows, 4).abs(),
        "beta": randn(rows, 4).sigmoid(),
        "state": randn(3, 4, 128, 128, dtype=torch.float32),
        "slots": ints([2, 0]),
    }


def decode(mixed, g, beta, state, slots):
    return plait.delta_decode(*mixed.split([2, 2, 4], 1), g, beta, state, slots=slots)


def prefill(mixed, g, beta, state, slots, cu_seqlens):
    return plait.delta_prefill(*mixed.split([2, 2, 4], 1), g, beta, state, slots=slots, cu_seqlens=cu_seqlens)


def without_triton():
    return mock.patch.object(triton.runtime.JITFunction, "run", side_effect=AssertionError("took the ordinary path"))


@pytest.fixture(params=["decode", "triton", "hopper"], ids=["decode", "triton prefill", "hopper prefill"])
def warmed(request, monkeypatch):
    """A step that has a shortcut, tensors that it has not seen, and what the ordinary path does with them."""
    if request.param == "hopper" and not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delenv("PLAIT_CHECK", raising=False)
    monkeypatch.setenv("PLAIT_BACKEND", "" if request.param == "decode" else request.param)
    if request.param == "decode":
        step, tensors = decode, inputs(2)
    else:
        step, tensors = prefill, inputs(4096) | {"cu_seqlens": boundaries([4000, 96])}
    expected = effects(step, copied(tensors))
    others = copied(tensors) | {"mixed": torch.randn_like(tensors["mixed"])}
    for _ in range(3):
        step(**others)
    return step, tensors, expected


@pytest.mark.gpu
@on_nvidia
class TestOnTheGpu:
    def test_same_bits(self, warmed):
        step, tensors, expected = warmed
        with without_triton(), record_choices() as choices:
            assert_same(effects(step, tensors), expected)
        assert len(choices) == 1

    def test_graph(self, warmed):
        step, tensors, expected = warmed
        mixed, graph = tensors["mixed"].clone(), torch.cuda.CUDAGraph()
        tensors["mixed"].zero_()
        with without_triton(), torch.cuda.graph(graph):
            actual = effects(step, tensors)
        tensors["mixed"].copy_(mixed)
        graph.replay()
        assert_same(actual, expected)

    def test_stream_of_another_thread(self, warmed):
        step, tensors, expected = warmed
        mixed = tensors["mixed"].clone()
        tensors["mixed"].zero_()
        torch.cuda.synchronize()

        def late():
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda._sleep(50_000_000)  # a kernel on another stream would run first, on the zeros
                tensors["mixed"].copy_(mixed)
                return effects(step, tensors)

        with without_triton(), ThreadPoolExecutor(1) as pool:
            actual = pool.submit(late).result()
        torch.cuda.synchronize()
        assert_same(actual, expected)

    def test_captures_do_not_switch_off_the_check_of_values(self, monkeypatch):
        monkeypatch.setenv("PLAIT_CHECK", "1")
        tensors = inputs(2)
        decode(**tensors)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            for _ in range(4):
                decode(**tensors)
        with pytest.raises(plait.InputError, match="both 1"):
            decode(**tensors | {"slots": ints([1, 1])})
