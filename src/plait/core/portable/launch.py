"""Launches Triton kernels on their tensors' device, and says what that device offers."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = bool(triton.knobs.runtime.interpret)


@triton.jit
def _probe_kernel(x: tl.tensor) -> None:
    tl.store(x, 0.0)


def probe(device: torch.device) -> str | None:
    """The reason that no kernel can run on `device`, if there is one. Compiles a small kernel, but launches nothing."""
    if INTERPRETED:
        return None
    if device.type != "cuda":
        return f"the tensors are on {device}, and Triton needs a GPU (or TRITON_INTERPRET=1)"
    if torch.version.hip is None and torch.cuda.get_device_capability(device) < (8, 0):
        return f"{torch.cuda.get_device_name(device)} is older than Ampere"
    try:
        with torch.cuda.device(device):
            _probe_kernel.warmup(torch.float32, grid=(1,))._init_handles()
    except Exception as error:  # a missing C compiler, Python headers or ptxas each raise something else
        return f"Triton cannot compile here ({type(error).__name__}: {error}); it needs a C compiler and Python's headers"
    return None
