"""A pytest plugin that makes its process one of SGLang's, with plait loaded by SGLang's own loader."""

import contextlib
import inspect
import os
import sys
from importlib import import_module
from unittest import mock

import pytest
import torch

from tests.hosts.sglang import absent
from tests.hosts.sglang.peers import SGLANG
from tests.support import DEVICE, ON_HOPPER

# The interpreter's bf16 arithmetic is wrong, and SGLang's kernels do not work around that.
DTYPE = torch.bfloat16 if DEVICE == "cuda" else torch.float16


def load():
    sys.path.append(str(SGLANG))  # last, so that a package of both environments is plait's
    absent.install()
    os.environ["PLAIT_SGLANG"] = "force"  # hooks every route. `as_on_hopper` then takes the force away
    import_module("sglang.srt.plugins").load_plugins()
    _skip_tuning()
    if DEVICE == "cpu":
        _suit_the_interpreter()


def _kernel_globals():
    modules = [module for name, module in sys.modules.items() if name.startswith("sglang.kernels.ops.attention.")]
    return [(module, name, value) for module in modules for name, value in vars(module).items()]


def _skip_tuning():
    """Tuning takes minutes on a GPU, and the interpreter cannot time anything."""
    from triton.runtime import Autotuner, KernelInterface

    for _, _, kernel in _kernel_globals():
        while isinstance(kernel, KernelInterface):
            if isinstance(kernel, Autotuner):
                kernel.configs = [min(kernel.configs, key=lambda config: abs(config.num_warps - 4))]
            kernel = kernel.fn


def _widen_bf16_products():
    """SGLang's KDA prefill multiplies in bf16 whatever its inputs, and the interpreter would multiply their bits."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widened(builder, a, b, *rest):
        a, b = (builder.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return dot(builder, a, b, *rest)

    InterpreterBuilder.create_dot = widened


def _suit_the_interpreter():
    import triton.language as tl

    _widen_bf16_products()
    for module, name, value in _kernel_globals():
        # The interpreter swaps the members of `tl` at each launch, which an alias such as `exp = tl.exp` would miss.
        if inspect.isfunction(value) and getattr(tl, value.__name__, None) is value:
            setattr(module, name, lambda *arguments, name=value.__name__: getattr(tl, name)(*arguments))
        elif name == "libdevice":  # which it lacks
            setattr(module, name, tl)
    torch.cpu.device = lambda index: contextlib.nullcontext()
    torch.cuda.get_device_properties = lambda device: mock.Mock(multi_processor_count=1)


def pytest_sessionstart():
    load()


def the_router():
    from sglang.srt.plugins.hook_registry import HookRegistry

    assert HookRegistry._hooks, "SGLang did not find the plugin: plait must be installed, for its entry point"
    (_, hook, _), *_ = next(iter(HookRegistry._hooks.values()))
    return hook.func.__self__


def without_plait():
    return mock.patch.object(the_router(), "_why_not_on_device", "the test wants SGLang's own")


def forced():
    return mock.patch.object(the_router(), "forced", True)


@pytest.fixture(autouse=True)
def as_on_hopper():
    """PLAIT_SGLANG=1. On a CPU the routes choose the calls that they would there, and run them on the torch backend."""
    router = the_router()
    with torch.inference_mode(), mock.patch.dict(vars(router), _logged=set()):
        if DEVICE == "cpu" or ON_HOPPER:
            router.forced = False
        if DEVICE == "cpu":
            router._why_not_on_device = None
        yield
