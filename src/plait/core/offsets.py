"""Finds the written tensors whose place in their allocation Inductor would lose, while a call is functionalised."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.fx import Node

_COPIES: dict[Any, int] = {  # each with the position of its source
    torch.ops.aten.clone.default: 0,
    torch.ops.aten._to_copy.default: 0,
    torch.ops.prims.convert_element_type.default: 0,
    torch.ops.aten.copy.default: 1,
    torch.ops.aten.slice_scatter.default: 1,
}


def current(x: Tensor) -> Tensor:
    """The value in the graph. After an assignment that is a new tensor, while `x` reports the old one's offset."""
    return x.from_functional() if isinstance(x, FunctionalTensor) else x


def has_offset(x: Tensor) -> bool:
    return isinstance(offset := x.storage_offset(), torch.SymInt) or offset != 0


def _node_of(x: Tensor) -> Node | None:
    """None in a pass that makes no graph."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    slot = get_proxy_slot(current(x), mode.tracer, None) if mode else None
    return None if slot is None else slot.proxy.node


def _is_copy_of_view(node: Any) -> bool:
    source = node
    while isinstance(source, Node) and source.target in _COPIES:
        source = source.args[_COPIES[source.target]]
    value = source.meta.get("val") if isinstance(source, Node) and source is not node else None
    return isinstance(value, Tensor) and has_offset(value)


def _is_input(node: Any) -> bool:
    """Also after custom ops have written it. The last results of each are its bases."""
    while node.target is operator.getitem and "_all_bases" in (call := node.args[0]).kwargs:
        node = call.kwargs["_all_bases"][node.args[1] - len(call.meta["val"])]
    return node.op == "placeholder"


def would_be_misplaced(x: Tensor, base: Tensor) -> bool:
    """Whether an op must write a copy of `x`, which is `base` or a view of it."""
    if not isinstance(base, FunctionalTensor):
        return False
    if not base.is_base_tensor() and has_offset(base):  # a view that is detached, or of another dtype, hides its base
        return True
    if (node := _node_of(base)) is None:
        return False
    if _is_copy_of_view(node):  # Inductor drops the copy, and then clones the view as if it had no offset
        return True
    # The result of an assignment loses its offset after the view's distance from it has been traced.
    return x is not base and isinstance(current(base).storage_offset(), torch.SymInt) and not _is_input(node)
