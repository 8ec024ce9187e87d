"""Lets an eager call that is like an earlier one skip its checks and choices, and go straight to its launches."""

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from plait.core.tape import taping

try:
    from plait.core.script import MISS, Script, write_script
except (ImportError, AttributeError):  # scripts use private parts of PyTorch, and plait works without them
    _AVAILABLE = False
else:
    _AVAILABLE = True

Function = TypeVar("Function", bound=Callable[..., Any])

_OUTLINES = 512  # that each function remembers
_VARIANTS = 8  # scripts for one outline, which differ in strides, dtypes, alignment or settings
_SCALARS = (type(None), bool, int, float, str)
# Taping costs several calls, so it waits for a repeat, and tries ever less often where it fails.
_TAPED_MISSES, _RETRY_PERIOD = (2, 4, 16, 64), 1024


def _outline(x: Any) -> Hashable:
    """Only finds the scripts worth trying: each checks the call for itself."""
    kind = type(x)
    if (kind is Tensor or kind is torch.nn.Parameter) and not x.is_nested:
        return x.shape
    if kind in _SCALARS:
        return x
    if isinstance(x, (tuple, list)):
        return tuple(map(_outline, x))
    raise TypeError


def _is_plain_eager() -> bool:
    """Whether nothing is tracing the call or changing what PyTorch's functions do."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


@dataclass
class _Entry:
    scripts: list["Script"] = field(default_factory=list)
    misses: int = 0


class _Scripts:
    """Those of one function. A race between threads costs a miss or a second tape, and nothing else."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.forget()

    def forget(self) -> None:
        self.latest: Script = lambda args, kwargs: MISS
        self.entry = functools.lru_cache(_OUTLINES)(lambda outline: _Entry())

    def _find(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Entry | None:
        try:
            return self.entry(_outline((args, *kwargs, *kwargs.values()))) if _is_plain_eager() else None
        except TypeError:
            return None

    def search(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Runs a call that is not like the latest."""
        if (entry := self._find(args, kwargs)) is None:
            return self.function(*args, **kwargs)
        for known in entry.scripts:
            if (result := known(args, kwargs)) is not MISS:
                self.latest = known
                return result
        entry.misses += 1
        if len(entry.scripts) >= _VARIANTS or (entry.misses not in _TAPED_MISSES and entry.misses % _RETRY_PERIOD):
            return self.function(*args, **kwargs)
        with taping((args, *kwargs.values())) as tape:
            result = self.function(*args, **kwargs)
        if script := write_script(tape, args, kwargs, result):
            entry.scripts.append(script)
            self.latest, entry.misses = script, 0
        return result


_every: list[_Scripts] = []


def shortcut(function: Function) -> Function:
    """For a function that checks its arguments, makes views and allocations, and calls ops that launch through `run`.

    What it does may depend only on its scalars, its tensors' metadata and addresses modulo 16, and `settings`. If it
    uses PyTorch for anything more, such as a copy, that call simply gets no shortcut.
    """
    if not _AVAILABLE:
        return function
    scripts = _Scripts(function)
    _every.append(scripts)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return function(*args, **kwargs)
        result = scripts.latest(args, kwargs)
        return scripts.search(args, kwargs) if result is MISS else result

    # Dynamo limits the compilations of each code object, so the functions must not share one.
    call.__code__ = call.__code__.replace(co_name=function.__name__)
    return cast(Function, functools.wraps(function)(call))


def forget_shortcuts() -> None:
    """For code that patches how kernels are chosen."""
    for scripts in _every:
        scripts.forget()
