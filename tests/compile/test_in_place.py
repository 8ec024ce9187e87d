"""Under Inductor every function works on the caller's own memory, with eager's bits, in one graph for all sizes."""

import contextlib
from collections import Counter

import pytest
import torch
from torch._dynamo.utils import counters
from torch.overrides import BaseTorchFunctionMode

import plait
from plait.compat import fla
from plait.core.op import Op, record_choices
from plait.core.trees import named_tensors
from tests.compile import model
from tests.compile.inductor import assert_no_kernels, generating, no_copies_around_the_ops
from tests.composition import assert_same, copied
from tests.support import randn

SIZES = [(7, 29), (9, 40), (5, 23), (11, 32)]  # requests, and tokens


class Holder(torch.nn.Module):
    def __init__(self, step, cut, memory):
        super().__init__()
        self.step, self.cut, self.names = step, cut, tuple(memory)
        for name, x in memory.items():
            self.register_buffer(name, x)

    def forward(self, x):
        return self.step(x, self.cut(**{name: getattr(self, name) for name in self.names}))


def cut_inside(step, cut, memory, wrap):
    function = wrap(lambda x, memory: step(x, cut(**memory)))
    return lambda x: function(x, memory)


def cut_outside(step, cut, memory, wrap):
    function, layers = wrap(step), cut(**memory)
    return lambda x: function(x, layers)


def as_buffers(step, cut, memory, wrap):
    return wrap(Holder(step, cut, memory))


def later_layers(step, cut, memory, wrap):
    """The graph's inputs are views themselves."""
    return cut_inside(step, cut, {name: x if name == "cursor" else x[1:] for name, x in memory.items()}, wrap)


@contextlib.contextmanager
def uses_of(memory, monkeypatch):
    """Yields a count of the views of `memory` that each argument of each op gets."""
    uses, check = Counter(), Op._check_memory
    owners = {x.untyped_storage().data_ptr(): name for name, x in memory.items()}

    def noting(self, call):
        for name, x in named_tensors(call, call._fields).items():
            if owner := owners.get(x.untyped_storage().data_ptr()):
                uses[self.name, name, owner, x.storage_offset(), x.shape, x.stride()] += 1
        return check(self, call)

    with monkeypatch.context() as patch:
        patch.setattr(Op, "_check_memory", noting)
        yield uses


@pytest.mark.parametrize(
    ("step", "allocate", "cut", "hold", "dynamic", "mode"),
    [
        (model.whole_step, model.separate, model.gathered, cut_inside, True, torch.inference_mode),
        (model.short_step, lambda: model.stacked(2), model.unstacked, as_buffers, None, torch.inference_mode),
        (model.short_step, lambda: model.stacked(3), model.unstacked, later_layers, True, torch.no_grad),
        (model.short_step, lambda: model.stacked(2), model.unstacked, cut_outside, True, torch.inference_mode),
        (model.short_step, model.interleaved, model.halved, cut_inside, True, torch.inference_mode),
        (model.short_step, model.interleaved, model.halved, cut_outside, True, torch.no_grad),
    ],
    ids=["inputs", "layers of buffers", "layers of views", "layers given", "halves", "halves given"],
)
def test_one_graph_writes_in_place(step, allocate, cut, hold, dynamic, mode, monkeypatch):
    memory = allocate()
    twin = copied(memory)
    compiled = hold(step, cut, memory, lambda function: torch.compile(function, fullgraph=True, dynamic=dynamic))
    eager = hold(step, cut, twin, lambda function: function)
    with generating() as sources, mode():
        for number, sizes in enumerate(SIZES):
            x = model.batch(*sizes)
            if not dynamic and not number:  # or the first graph would be for these sizes alone
                for name, tensor in x.items():
                    if axis := [at for at, size in enumerate(tensor.shape) if size in (*sizes, sizes[0] + 1)]:
                        torch._dynamo.maybe_mark_dynamic(x[name], axis)
            with uses_of(twin, monkeypatch) as expected_uses, BaseTorchFunctionMode():  # which takes no shortcut
                expected = eager(x)
            watching = no_copies_around_the_ops() if number == 1 else contextlib.nullcontext()
            with uses_of(memory, monkeypatch) as uses, watching:
                actual = compiled(x)
            assert uses == expected_uses
            assert {use[2] for use in uses} == set(memory)
            assert_same([*actual, *memory.values()], [*expected, *twin.values()])
    assert len(sources) == 1
    assert_no_kernels(sources)


def test_a_backend_that_clones_loses_no_write_to_tensors_that_share_an_allocation():
    x, memory = model.batch(*SIZES[0]), model.stacked(2)
    twin, compiled = copied(memory), torch.compile(model.short_step, fullgraph=True, backend="aot_eager")
    actual, expected = compiled(x, model.unstacked(**memory)), model.short_step(x, model.unstacked(**twin))
    assert_same([*actual, *memory.values()], [*expected, *twin.values()])


def test_offsets_that_inductor_would_lose_are_kept():
    def step(q, g, detached, raw, saved, assigned, read):
        assigned[2] = assigned[0]
        earlier = read.clone()
        pools = detached[1].detach(), raw[2].view(torch.float32)[1:], saved[1].clone(), assigned[2:], read
        outs = [plait.delta_decode(q, q, q, -g, g, pool) for pool in pools]
        options = {"initial_state": saved[2, :2], "output_final_state": True, "use_qk_l2norm_in_kernel": True}
        outs += fla.chunk_gated_delta_rule(*[q[:, None]] * 3, -g[:, None], g[:, None], **options)
        return [*outs, pools[2], read - earlier]

    def cut(memory):
        detached, raw, saved, assigned, read = memory
        return detached, raw.view(torch.int32), saved, assigned[1], read[1]

    q, g = randn(2, 5, 16, dtype=torch.float32), randn(2, 5, dtype=torch.float32).sigmoid()
    memory = [randn(3, 4, 5, 16, 16, dtype=torch.float32) for _ in range(5)]
    twin = [x.clone() for x in memory]
    with generating(), torch.no_grad():
        actual = torch.compile(step, fullgraph=True, dynamic=True)(q, g, *cut(memory))
    assert_same([*actual, *memory], [*step(q, g, *cut(twin)), *twin])


def test_the_whole_step_calls_every_function():
    with record_choices() as choices:
        model.whole_step(model.batch(*SIZES[0]), model.gathered(**model.separate()))
    settings = {"batch_invariant", "use_backend", "warmup"}
    functions = {name for name in plait.__all__ if name.islower()} - settings - {"paged_attention"}
    assert {choice.op for choice in choices} == functions | {"residual_score", "residual_premix"}


def test_memory_that_a_call_only_reads_is_not_an_output_of_the_graph():
    """So it may be an expanded view."""
    x, (layer,) = model.batch(*SIZES[0]), model.gathered(**model.separate())
    arguments = x["prefix"], layer.bank[:1].expand(len(x["prefix"]), -1, -1), x["score_weights"][0]
    compiled = torch.compile(plait.attn_residual, fullgraph=True, backend="aot_eager")
    assert_same([compiled(*arguments, nvb=2)], [plait.attn_residual(*arguments, nvb=2)])


@pytest.mark.gpu
@torch.inference_mode()
def test_reduce_overhead_replays_on_a_modules_buffers(monkeypatch):
    memory = model.stacked(1)
    twin = copied(memory)
    compiled = torch.compile(Holder(model.whole_step, model.unstacked, memory), fullgraph=True, mode="reduce-overhead")
    counters.clear()
    with generating() as sources:
        for sizes in SIZES[:3]:
            for _ in range(4):  # PyTorch runs it, captures it, and from then on replays it
                x = model.batch(*sizes)
                torch.compiler.cudagraph_mark_step_begin()
                with uses_of(memory, monkeypatch) as uses:
                    actual = [out.clone() for out in compiled(x)]
                expected = model.whole_step(x, model.unstacked(**twin))
                assert_same([*actual, *memory.values()], [*expected, *twin.values()])
            assert not uses, "the last call was not a replay"
    assert not counters["inductor"]["cudagraph_skips"]
    assert len(sources) == 2  # for the first sizes, and then for any
    assert_no_kernels(sources)
