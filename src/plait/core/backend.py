"""Which backends exist, what the user asked of them, and whether they work on a device."""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from plait.core.errors import BackendError

BACKENDS = ("hopper", "triton", "torch")  # in order of preference

_forced: ContextVar[str | None] = ContextVar("plait_backend", default=None)
_invariant: ContextVar[bool | None] = ContextVar("plait_batch_invariant", default=None)


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() not in ("", "0", "false", "no", "off")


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


@contextmanager
def batch_invariant(enabled: bool = True) -> Iterator[None]:
    """Makes a request's bits on a GPU independent of its batch, in this thread, whatever PLAIT_BATCH_INVARIANT says.

    A CUDA graph keeps the mode that it was captured in.
    """
    token = _invariant.set(bool(enabled))
    try:
        yield
    finally:
        _invariant.reset(token)


def is_batch_invariant() -> bool:
    enabled = _invariant.get()
    return is_switched_on("PLAIT_BATCH_INVARIANT") if enabled is None else enabled


# os.environ.get takes a microsecond to say that a variable is unset, and the dictionary behind it no time.
_variable = getattr(os.environ, "_data", os.environ).get
_BACKEND, _INVARIANT, _CHECK = (
    getattr(os.environ, "encodekey", str)(f"PLAIT_{name}") for name in ("BACKEND", "BATCH_INVARIANT", "CHECK")
)


def settings() -> tuple[object, ...]:
    """Everything that the user can set to change how a call runs, in a form that is only good for comparing."""
    return _forced.get(), _invariant.get(), _variable(_BACKEND), _variable(_INVARIANT), _variable(_CHECK)


@functools.cache
def why_not_triton(device: torch.device) -> str | None:
    """The reason that no Triton kernel can run on `device`, if there is one."""
    try:
        from plait.core.portable.launch import probe
    except ImportError as error:
        return f"Triton does not import ({error}); GPU builds of PyTorch for Linux include it"
    return probe(device)


@functools.cache
def why_not_hopper(device: torch.device) -> str | None:
    """The reason that no Gluon kernel can run on `device`, if there is one."""
    if device.type != "cuda":
        return f"the tensors are on {device}, not on a Hopper GPU"
    if torch.version.hip is not None or torch.cuda.get_device_capability(device) != (9, 0):
        return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU (compute capability 9.0)"
    if reason := why_not_triton(device):
        return reason
    from plait.core.portable.launch import INTERPRETED

    if INTERPRETED:
        return "Triton's interpreter cannot run Gluon; unset TRITON_INTERPRET"
    try:
        importlib.import_module("triton.experimental.gluon.language.nvidia.hopper")
    except ImportError as error:
        return f"Gluon does not import ({error}); Triton 3.6 and later include it"
    return None
