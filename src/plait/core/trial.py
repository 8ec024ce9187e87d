"""Checks a Hopper kernel against the portable one, on versions of Triton that have never run it.

Gluon is experimental, and a kernel that still compiles may no longer be right.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from plait.core.backend import is_batch_invariant
from plait.core.trees import named_tensors

TESTED_TRITON = ("3.6",)  # the releases on which the tests have passed on a Hopper GPU
_TOLERANCE = 2e-2  # each backend is within 1e-2 of the truth


def untested_triton() -> str | None:
    """The installed version of Triton, unless it is a tested one."""
    import triton

    return None if ".".join(triton.__version__.split(".")[:2]) in TESTED_TRITON else str(triton.__version__)


def normal_source(seed: int = 0) -> Callable[..., Tensor]:
    """For samples. The caller's random numbers must not move."""
    generator = torch.Generator().manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _kind(field: Any) -> Hashable:
    if isinstance(field, list):
        return tuple(map(_kind, field))
    return (field.dtype, field.dim()) if isinstance(field, Tensor) else field


def variant_of(call: Any) -> Hashable:
    """What picks the kernels that a call compiles. No length or batch size is part of it."""
    return call[0].device, is_batch_invariant(), _kind(list(call)), getattr(call, "compiled_sizes", ())


def _root_cause(error: BaseException) -> str:
    """Triton wraps an error once for each device function, and quotes source before it says what is wrong."""
    while error.__cause__ is not None:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"


def why_fails(sample: Any, hopper: Callable[[Any], None]) -> str | None:
    try:
        hopper(sample)
    except torch.OutOfMemoryError:  # says nothing about the kernel, and the verdict is kept
        raise
    except Exception as error:
        return f"the kernel fails on Triton {untested_triton()} ({_root_cause(error)})"
    return None


def why_differs(
    sample: Any, writes: tuple[str, ...], hopper: Callable[[Any], None], portable: Callable[[Any], None]
) -> str | None:
    """Runs both kernels on `sample`, and says what is wrong with the first, if anything. Waits for the device."""
    twin = sample._replace(**{name: tree_map_only(Tensor, Tensor.clone, getattr(sample, name)) for name in writes})
    if reason := why_fails(sample, hopper):
        return reason
    portable(twin)
    twins = named_tensors(twin, writes)
    for name, x in named_tensors(sample, writes).items():
        expected = twins[name].float()
        difference = float((x.float() - expected).norm() / expected.norm())
        if not difference <= _TOLERANCE:
            return f"on Triton {untested_triton()} the kernel's {name} differs from triton's by {difference:.2g}"
    return None
