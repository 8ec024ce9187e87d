"""Which backends exist, which one the user asked for, and whether Triton works on a device."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from plait.core.errors import BackendError

BACKENDS = ("hopper", "triton", "torch")  # in order of preference

_forced: ContextVar[str | None] = ContextVar("plait_backend", default=None)


def _known(name: str, source: str) -> str:
    if name not in BACKENDS:
        raise BackendError(f"{source} names the backend {name!r}, but the backends are {', '.join(BACKENDS)}")
    return name


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's calls on one backend, whatever PLAIT_BACKEND says. One that it cannot run is an error."""
    token = _forced.set(_known(name, "use_backend"))
    try:
        yield
    finally:
        _forced.reset(token)


def forced_backend() -> str | None:
    name = _forced.get() or os.environ.get("PLAIT_BACKEND")
    return _known(name, "PLAIT_BACKEND") if name else None


@functools.cache
def why_not_triton(device: torch.device) -> str | None:
    """The reason that no Triton kernel can run on `device`, if there is one."""
    try:
        from plait.core.portable.launch import probe
    except ImportError as error:
        return f"Triton does not import ({error}); GPU builds of PyTorch for Linux include it"
    return probe(device)
