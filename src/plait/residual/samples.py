"""A small made-up call, on which the Hopper kernel is checked against the portable one.

It has the options, dtypes, hidden size and optional tensors of a given call, so that it runs the same kernel.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from plait.core.trial import normal_source
from plait.residual.calls import ResidualCall

_ELEMENTS = 1 << 21  # in the prefix: more than a GPU's blocks take at once, so that their rings cross tokens
_WEIGHTS = ("score_weight", "norm_weight", "score_factor")


def mixes_like(call: ResidualCall) -> Iterator[ResidualCall]:
    normal, hidden = normal_source(), call.prefix.shape[1]
    tokens = _ELEMENTS // max(hidden, 2048)
    shapes = dict.fromkeys(_WEIGHTS, (hidden,)) | {
        "bank": (tokens, call.nvb + 1, hidden),
        "premixed_score": (tokens,),
        "scores": (call.frozen()[1] + 1, tokens),
    }

    def like(name: str) -> Any:
        shape, size = shapes.get(name, (tokens, hidden)), hidden**-0.5 if name == "score_weight" else 1
        return tree_map_only(Tensor, lambda x: (normal(*shape) * size).to(x), getattr(call, name))

    yield ResidualCall._make(map(like, call._fields))
