"""The tests of how an op composes with PyTorch, for a family to inherit."""

import contextlib
from collections import namedtuple

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from plait.core.library import on_bases
from tests.layouts import same_bits

on_gpu_kernels = pytest.mark.parametrize("backend", ["triton"], indirect=True)


class OpCalls(TorchDispatchMode):
    """Records the calls of plait's torch.library ops."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "plait":
            self.calls.append((op, tree_map_only(torch.Tensor, torch.clone, list(args))))
        return op(*args, **(kwargs or {}))


def copied(tensors, device=None):
    return {name: x.to(device, copy=True) for name, x in tensors.items()}


def effects(step, tensors):
    """What a step returns, and its arguments afterwards."""
    return [x for x in tree_leaves([step(**tensors), tensors]) if x is not None]


def assert_same(actual, expected):
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        assert same_bits(a.cpu(), b.cpu()), f"tensor {index} differs"


def check_schema(step, arguments):
    with OpCalls() as recorder:
        step(**arguments)
    ((op, flattened),) = recorder.calls
    torch.library.opcheck(op, tuple(flattened), test_utils="test_schema")


def check_op(op, arguments):
    """All of opcheck, on the op and on the overload that a compiled graph calls in its place."""
    torch.library.opcheck(op, tuple(arguments))
    if "on_bases" in op.overloadpacket.overloads():
        schema = op._schema.arguments
        call = namedtuple("Call", [field.name for field in schema])(*arguments)
        fields, views = on_bases(call, [field.name for field in schema if field.is_write])
        torch.library.opcheck(op.overloadpacket.on_bases, (*fields, *views))


def check_graph_follows(step, tensors, others):
    """A step captured on `tensors` acts on the values of `others` once they are copied in."""
    expected = effects(step, copied(others))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = effects(step, tensors)
    for name, x in others.items():
        tensors[name].copy_(x)
    graph.replay()
    assert_same(captured, expected)


@contextlib.contextmanager
def waiting_forbidden():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.usefixtures("backend")
class Composes:
    """A subclass has a `case` fixture: a function, its tensor arguments by name, and others of the same shapes."""

    def test_same_bits_on_repeat(self, case):
        step, tensors, others = case
        first = effects(step, copied(tensors))
        step(**others)
        with torch.inference_mode():
            assert_same(effects(step, copied(tensors)), first)

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_compiles_to_one_graph(self, case, dynamic):
        step, tensors, _ = case
        torch.compiler.reset()
        compiled = torch.compile(lambda **named: step(**named), fullgraph=True, backend="aot_eager", dynamic=dynamic)
        assert_same(effects(compiled, copied(tensors)), effects(step, tensors))

    def test_schema_declares_what_is_written(self, case):
        step, tensors, _ = case
        check_schema(step, tensors)

    def test_ignores_autocast(self, case):
        step, tensors, _ = case
        expected = effects(step, copied(tensors))
        with torch.autocast(expected[0].device.type, torch.float16):
            assert_same(effects(step, tensors), expected)

    @pytest.mark.gpu
    @on_gpu_kernels
    def test_graph_replays_with_new_values(self, case):
        check_graph_follows(*case)

    @pytest.mark.gpu
    @on_gpu_kernels
    def test_never_waits_for_the_gpu(self, case, monkeypatch):
        monkeypatch.delenv("PLAIT_CHECK", raising=False)
        step, tensors, others = case
        step(**others)
        with waiting_forbidden():
            step(**tensors)

    @pytest.mark.gpu
    @on_gpu_kernels
    def test_runs_on_the_current_stream(self, case):
        step, tensors, others = case
        expected = effects(step, copied(others))
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # a kernel on another stream would run first, on the old values
            for name, x in others.items():
                tensors[name].copy_(x)
            actual = effects(step, tensors)
        torch.cuda.synchronize()
        assert_same(actual, expected)

    @pytest.mark.gpu
    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    @on_gpu_kernels
    def test_runs_on_the_tensors_gpu(self, case):
        step, tensors, _ = case
        actual = effects(step, copied(tensors, "cuda:1"))
        assert torch.cuda.current_device() == 0
        assert {x.device.index for x in actual} == {1}
        assert_same(actual, effects(step, tensors))
