"""Compiles with Inductor, and sees whether anything but plait's ops moved data."""

import contextlib
import re
from unittest import mock

import torch
import torch._functorch.config
import torch._inductor.config
from torch._inductor.graph import GraphLowering


@contextlib.contextmanager
def generating():
    """Yields a list that gains the source of each graph that is compiled. None comes from a cache."""
    sources = []
    torch.compiler.reset()
    with (
        torch._inductor.config.patch({"fx_graph_cache": False, "cpp.vec_isa_ok": False}),  # or it probes a C++ compiler
        torch._functorch.config.patch(enable_autograd_cache=False),
        mock.patch.object(GraphLowering, "save_output_code", sources.append),
    ):
        yield sources


def assert_no_kernels(sources):
    """A clone or a copy back is a kernel of Inductor's own, or one of PyTorch's ops."""
    assert sources
    for source in sources:
        code = re.sub("#.*", "", source)
        assert "torch.ops.plait." in code
        assert not re.findall(r"cpp_fused\w*|triton_\w*fused\w*|\baten\.\w+\.\w+\(|\.copy_\(", code)


@contextlib.contextmanager
def no_copies_around_the_ops():
    """PyTorch can also copy outside the code that it generates."""

    def is_inside(event):
        return event is not None and (event.name.startswith("plait::") or is_inside(event.cpu_parent))

    with torch.autograd.profiler.profile() as profile:
        yield
    events = profile.function_events
    assert any(map(is_inside, events))
    assert not [event.name for event in events if re.search("copy|clone", event.name) and not is_inside(event)]
