"""Finds the tensors in nested arguments and results."""

from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves


def tensors_in(nest: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, Tensor)]
