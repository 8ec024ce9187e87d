"""Switches one model to plait and back. Only that model's own modules change: no class, global or shared config."""

import copy
from types import MethodType
from typing import Any

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel

from plait.core.checks import fail
from plait.hosts.transformers.layers import kind_of
from plait.hosts.transformers.linear import forward_on_plait
from plait.hosts.transformers.masks import plan_mask
from plait.hosts.transformers.refusals import refuse_model_call
from plait.hosts.transformers.reroute import globals_used, linear_calls
from plait.hosts.transformers.room import ROOM_HOOK
from plait.hosts.transformers.softmax import attend
from plait.hosts.transformers.stock import IMPLEMENTATION, STOCK_CONFIG

AttentionInterface.register(IMPLEMENTATION, attend)
AttentionMaskInterface.register(IMPLEMENTATION, plan_mask)

# What was replaced is kept on each module, so that a deep copy of an enabled model can be disabled too.
_STOCK_FORWARD = "_plait_stock_forward"
_HOOK = "_plait_hook"


def _forward_slot(module: nn.Module) -> str:
    """Accelerate, which spreads models over devices, wraps `forward` and keeps the real one under another name."""
    return "_old_forward" if "_old_forward" in vars(module) else "forward"


def _has_known_forward(module: nn.Module) -> bool:
    function = getattr(getattr(module, _forward_slot(module)), "__func__", None)
    return function is type(module).forward or getattr(function, "__module__", None) == forward_on_plait.__module__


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
        if linear_calls(module) and not _has_known_forward(module):
            fail("enable", f"{name}.forward has already been replaced", "load the model without use_kernels or patches")


def enable(model: nn.Module) -> dict[str, tuple[str, ...]]:
    """Runs `model`'s softmax, delta-rule and convolution calls on plait, until `disable`.

    Returns what it replaced, by layer name: a linear layer's functions, or a softmax layer's attention implementation.
    Other models are left alone, so `model.config` becomes a copy. Enabling a model twice changes nothing more.
    """
    _check_is_module("enable", model)
    _check_can_route(model)
    disable(model)

    replaced: dict[str, tuple[str, ...]] = {}
    copies: dict[int, Any] = {}  # shared by all the copying, so that modules with one config still have one
    for name, module in model.named_modules():
        attributes = vars(module)
        if isinstance(stock := attributes.get("config"), PreTrainedConfig):
            attributes["config"] = copy.deepcopy(stock, copies)
            attributes["config"]._attn_implementation = IMPLEMENTATION
            attributes[STOCK_CONFIG] = stock
            if "ALL_ATTENTION_FUNCTIONS" in globals_used(type(module).forward):
                replaced[name] = (stock._attn_implementation or "eager",)
        if isinstance(module, PreTrainedModel):
            attributes[_HOOK] = module.register_forward_pre_hook(refuse_model_call, with_kwargs=True)
        if calls := linear_calls(module):
            slot = _forward_slot(module)
            attributes[_STOCK_FORWARD] = attributes.get(slot)
            attributes[slot] = MethodType(forward_on_plait(type(module).forward, kind_of(module)), module)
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
        for hook in {_HOOK, ROOM_HOOK}.intersection(attributes):
            attributes.pop(hook).remove()
        if STOCK_CONFIG in attributes:
            configured.append((attributes, attributes.pop(STOCK_CONFIG)))

    for attributes, stock in configured:
        if attributes["config"]._attn_implementation == IMPLEMENTATION:
            attributes["config"]._attn_implementation_internal = stock._attn_implementation
    if all(attributes["config"].to_dict() == stock.to_dict() for attributes, stock in configured):
        for attributes, stock in configured:
            attributes["config"] = stock
