"""Finds the tensors in nested arguments and results."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]


def named_tensors(call: Any, fields: Iterable[str]) -> dict[str, Tensor]:
    """The tensors with elements in these fields of an op's call. Those of a list are named like `rows[2]`."""
    found = {}
    for name in fields:
        x = getattr(call, name)
        if isinstance(x, Tensor):
            found[name] = x
        elif isinstance(x, list):
            found |= {f"{name}[{index}]": part for index, part in enumerate(x) if isinstance(part, Tensor)}
    return {name: x for name, x in found.items() if x.numel()}
