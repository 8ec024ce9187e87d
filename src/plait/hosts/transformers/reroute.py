"""Copies a linear-attention layer's stock `forward`, so that the functions that it calls are plait's."""

import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import nn

from plait.hosts.transformers.functions import MODELS, REPLACEMENTS

_LINEAR_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in MODELS}


def globals_used(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()


def unboxed(value: Any) -> Any:
    """The `kernels` package keeps a function that it may swap in the closure of a module's `forward`."""
    if isinstance(value, nn.Module):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def _helpers(function: Any) -> dict[str, Any]:
    """The functions of its own module that `function` calls, other than those that plait replaces."""
    inner = inspect.unwrap(function)
    names = set(globals_used(inner)) - set(REPLACEMENTS)
    called = {name: unboxed(inner.__globals__.get(name)) for name in names}
    return {
        name: helper
        for name, helper in called.items()
        if inspect.isfunction(helper) and helper.__module__ == function.__module__ and helper is not function
    }


def _replaceable(function: Any) -> tuple[str, ...]:
    """Later versions of Transformers reach the convolution through a helper."""
    used = set(globals_used(function)).union(*map(_replaceable, _helpers(function).values()))
    return tuple(name for name in REPLACEMENTS if name in used)


def linear_calls(module: nn.Module) -> tuple[str, ...]:
    forward = type(module).forward
    return _replaceable(forward) if forward.__module__ in _LINEAR_MODULES else ()


@functools.cache
def reroute(function: Any) -> Callable[..., Any]:
    """A copy of a layer's `forward` or one of its helpers, decorators and all, whose globals lead to plait."""
    scope, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        closure = tuple(CellType(reroute(inner)) if cell.cell_contents is inner else cell for cell in closure)
    else:
        helpers = {name: reroute(helper) for name, helper in _helpers(function).items() if _replaceable(helper)}
        scope = scope | helpers | REPLACEMENTS
        del scope["__name__"]  # or torch.compile would look the globals up in the stock module
    rerouted = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    rerouted.__kwdefaults__ = function.__kwdefaults__
    return rerouted
