"""Imports SGLang's kernel modules without its serving runtime, whose dependencies need not be installed."""

import contextlib
import functools
import importlib
import importlib.util
import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import triton

KERNELS = "sglang.kernels.ops.attention"
MAMBA = "sglang.kernels.ops.mamba"
RESIDUAL = "sglang.srt.layers.attn_residual"  # the one part of the runtime that holds kernels which are timed

# Packages whose files are used, but whose __init__ would import the runtime.
_BARE = ("sglang", "sglang.kernels", "sglang.kernels.ops", KERNELS, MAMBA)
# Without its CUDA module KDA decode takes the Triton kernel, which is as fast on Hopper and needs no nvcc.
_HOLLOW = (
    "sglang.srt",
    "sglang.utils",
    "sglang.kernels.jit",
    "sglang.kernels.ops.memory",
    f"{KERNELS}.kda_packed_decode",
)


def _capability() -> tuple[int, int]:
    """Of the current NVIDIA GPU, or zeros."""
    return torch.cuda.get_device_capability() if torch.version.cuda and torch.cuda.is_available() else (0, 0)


def has_dependent_launch() -> bool:
    return _capability()[0] >= 9


def _true_answers() -> dict[str, Any]:
    """The kernels choose dependent launch and their tiles by these, so a plain no would slow them."""
    major, minor = _capability()
    return {
        "is_cuda": lambda: major > 0,
        "is_arch_support_pdl": has_dependent_launch,
        "is_sm90_supported": lambda: major == 9,
        "get_device_sm": lambda: 10 * major + minor,
        "get_jit_cuda_arch": lambda: SimpleNamespace(major=major, minor=minor),
        "torch_release": tuple(int(part) for part in torch.__version__.split(".")[:2]),
        "cdiv": triton.cdiv,
        "next_power_of_2": triton.next_power_of_2,
        "device_context": contextlib.nullcontext,  # a benchmark stays on the current device
        "envs": SimpleNamespace(SGLANG_USE_AITER=SimpleNamespace(get=bool)),
        "Phase": SimpleNamespace(PREFILL=None),
        "Backend": SimpleNamespace(TC_PIECEWISE=None),
    }


class _Hollow(ModuleType):
    """All else that the timed kernels ask of the runtime are questions, such as `is_npu()`, whose answer is no."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _true_answers().get(name, lambda *arguments, **keywords: False)


class _Finder(MetaPathFinder, Loader):
    def __init__(self, root: Path) -> None:
        self._root = root

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        location = self._root.joinpath(*name.split(".")[1:])
        if name == RESIDUAL:
            return importlib.util.spec_from_file_location(name, location.with_suffix(".py"))
        if name in _BARE or any(name == hollow or name.startswith(f"{hollow}.") for hollow in _HOLLOW):
            spec = ModuleSpec(name, self)
            spec.submodule_search_locations = [str(location)]
            return spec
        return None

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None if spec.name in _BARE else _Hollow(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


@functools.cache
def _install() -> None:
    if "sglang" in sys.modules:  # the process has the real runtime
        return
    spec = importlib.util.find_spec("sglang")
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError("No module named 'sglang'", name="sglang")
    sys.meta_path.insert(0, _Finder(Path(next(iter(spec.submodule_search_locations)))))


def load(module: str) -> ModuleType:
    _install()
    return importlib.import_module(module)


def load_helion(module: str) -> ModuleType:
    # Helion 1.6 imports this name, which PyTorch 2.11 lacks.
    compat = importlib.import_module("torch._inductor.runtime.triton_compat")
    vars(compat).setdefault("IntelGPUError", type("IntelGPUError", (Exception,), {}))
    return load(f"{KERNELS}.helion.{module}")
