"""Switches one model to plait and back. Only that model's own modules change: no class, global or shared config."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from plait.core.checks import fail
from plait.hosts.transformers import linear
from plait.hosts.transformers.masks import plan_mask
from plait.hosts.transformers.refusals import refuse_model_call
from plait.hosts.transformers.softmax import attend

_IMPLEMENTATION = "plait"
_LINEAR_MODULES = {f"transformers.models.{name}.modeling_{name}" for name in linear.MODELS}

# What was replaced is kept on each module, so that a deep copy of an enabled model can be disabled too.
_STOCK_CONFIG = "_plait_stock_config"
_STOCK_FORWARD = "_plait_stock_forward"
_HOOK = "_plait_hook"


def _globals_used(function: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code.co_names if code else ()


def _unboxed(value: Any) -> Any:
    """The `kernels` package keeps a function that it may swap in the closure of a module's `forward`."""
    if isinstance(value, nn.Module):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def _helpers(function: Any) -> dict[str, Any]:
    """The functions of its own module that `function` calls, other than those that plait replaces."""
    inner = inspect.unwrap(function)
    names = set(_globals_used(inner)) - set(linear.REPLACEMENTS)
    called = {name: _unboxed(inner.__globals__.get(name)) for name in names}
    return {
        name: helper
        for name, helper in called.items()
        if inspect.isfunction(helper) and helper.__module__ == function.__module__ and helper is not function
    }


def _replaceable(function: Any) -> tuple[str, ...]:
    """Later versions of Transformers reach the convolution through a helper."""
    used = set(_globals_used(function)).union(*map(_replaceable, _helpers(function).values()))
    return tuple(name for name in linear.REPLACEMENTS if name in used)


def _linear_calls(module: nn.Module) -> tuple[str, ...]:
    forward = type(module).forward
    return _replaceable(forward) if forward.__module__ in _LINEAR_MODULES else ()


@functools.cache
def _rerouted(function: Any) -> Callable[..., Any]:
    """A copy of a layer's `forward` or one of its helpers, decorators and all, whose globals lead to plait."""
    scope, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        closure = tuple(CellType(_rerouted(inner)) if cell.cell_contents is inner else cell for cell in closure)
    else:
        helpers = {name: _rerouted(helper) for name, helper in _helpers(function).items() if _replaceable(helper)}
        scope = scope | helpers | linear.REPLACEMENTS
        del scope["__name__"]  # or torch.compile would look the globals up in the stock module
    rerouted = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    rerouted.__kwdefaults__ = function.__kwdefaults__
    return rerouted


def _forward_slot(module: nn.Module) -> str:
    """Accelerate, which spreads models over devices, wraps `forward` and keeps the real one under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _has_known_forward(module: nn.Module) -> bool:
    function = getattr(getattr(module, _forward_slot(module)), "__func__", None)
    return function in (type(module).forward, _rerouted(type(module).forward))


def _check_is_module(function: str, model: nn.Module) -> None:
    if not isinstance(model, nn.Module) or not any(isinstance(part, PreTrainedModel) for part in model.modules()):
        fail(
            function,
            f"model must be a Transformers model, got {type(model).__name__}",
            "for a pipeline, pass its .model",
        )


def _check_can_route(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            has_plain_attention = module._supports_sdpa or module._supports_flash_attn or module._supports_flex_attn
            if not (has_plain_attention and module._can_set_attn_implementation()):
                fail(
                    "enable",
                    f"{type(module).__name__} has no attention that Transformers can swap",
                    "run this model without plait",
                )
        if _linear_calls(module) and not _has_known_forward(module):
            fail("enable", f"{name}.forward has already been replaced", "load the model without use_kernels or patches")


def enable(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """Runs `model`'s softmax, delta-rule and convolution calls on plait, until `disable`.

    Returns what it replaced, by layer name: a linear layer's functions, or a softmax layer's attention implementation.
    Other models are left alone, so `model.config` becomes a copy. Enabling a model twice changes nothing more.
    """
    _check_is_module("enable", model)
    _check_can_route(model)
    disable(model)
    AttentionInterface.register(_IMPLEMENTATION, attend)
    AttentionMaskInterface.register(_IMPLEMENTATION, plan_mask)

    replaced: dict[str, tuple[str, ...]] = {}
    copies: dict[int, Any] = {}  # shared by all the copying, so that modules with one config still have one
    for name, module in model.named_modules():
        attributes = vars(module)
        if isinstance(stock := attributes.get("config"), PreTrainedConfig):
            attributes["config"] = copy.deepcopy(stock, copies)
            attributes["config"]._attn_implementation = _IMPLEMENTATION
            attributes[_STOCK_CONFIG] = stock
            if "ALL_ATTENTION_FUNCTIONS" in _globals_used(type(module).forward):
                replaced[name] = (stock._attn_implementation or "eager",)
        if isinstance(module, PreTrainedModel):
            attributes[_HOOK] = module.register_forward_pre_hook(refuse_model_call, with_kwargs=True)
        if calls := _linear_calls(module):
            slot = _forward_slot(module)
            attributes[_STOCK_FORWARD] = attributes.get(slot)
            attributes[slot] = MethodType(_rerouted(type(module).forward), module)
            replaced[name] = calls
    return replaced


def disable(model: nn.Module) -> None:
    """Undoes `enable`, if it was called. A config that was edited in between stays with the model, edits and all."""
    _check_is_module("disable", model)
    configured = []
    for module in model.modules():
        attributes = vars(module)
        if _STOCK_FORWARD in attributes:
            slot = _forward_slot(module)
            attributes[slot] = attributes.pop(_STOCK_FORWARD)
            if attributes[slot] is None:
                del attributes[slot]
        if _HOOK in attributes:
            attributes.pop(_HOOK).remove()
        if _STOCK_CONFIG in attributes:
            configured.append((attributes, attributes.pop(_STOCK_CONFIG)))

    for attributes, stock in configured:
        if attributes["config"]._attn_implementation == _IMPLEMENTATION:
            attributes["config"]._attn_implementation_internal = stock._attn_implementation
    if all(attributes["config"].to_dict() == stock.to_dict() for attributes, stock in configured):
        for attributes, stock in configured:
            attributes["config"] = stock
