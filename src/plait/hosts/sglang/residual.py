"""Kimi K3's attention residuals. One launch replaces SGLang's add, scores, mix, output norm and bank write."""

import sys
from typing import Any

import torch
from torch import Tensor

from plait.core.shortcut import shortcut
from plait.hosts.sglang.route import HALVES, LAYERS, Route
from plait.residual.ops import attn_residual

_MODULE = f"{LAYERS}.attn_residual"
# Each makes an RMSNorm do more than plait's: quantise for the next layer, normalise a part, or round in between.
_NORM_OPTIONS = ("_quant_linear", "variance_size_override", "cast_x_before_out_mul", "override_orig_dtype")


@shortcut
def read(
    hidden: Tensor,
    pending: Tensor | None,
    bank: Tensor,
    weights: tuple[Tensor, Tensor | None],
    epsilons: tuple[float, float | None],
    nvb: int,
    write: bool,
) -> tuple[Tensor, Tensor]:
    """(the normalised mix, the prefix). The model may still hold either input, so their sum is a new tensor."""
    prefix = None if pending is None else torch.empty_like(hidden)
    eps, norm_eps = epsilons
    out = attn_residual(
        hidden,
        bank,
        *weights,
        nvb=nvb,
        eps=eps,
        norm_eps=norm_eps,
        addend=pending,
        prefix_out=prefix,
        write_prefix=write,
    )
    return out, hidden if prefix is None else prefix


def _forward(
    self: Any,
    hidden_states: Tensor,
    prefix_sum: Tensor | None,
    score_proj: Any,
    score_norm: Any,
    out_norm: Any,
    rows: slice | None = None,
    write: bool = False,
) -> tuple[Tensor, Tensor]:
    module = sys.modules[_MODULE]
    if type(out_norm) is not module.RMSNorm or any(getattr(out_norm, name) for name in _NORM_OPTIONS):
        raise NotImplementedError("the output norm is not a plain RMSNorm")
    if rows is None and self.written_on_slice:
        raise NotImplementedError("some rows of the bank are stale")
    bank = self.block_residual if rows is None else self.block_residual[rows]
    weights = module.get_cw(score_proj, score_norm), out_norm.weight
    epsilons = score_norm.variance_epsilon, out_norm.variance_epsilon
    result = read(hidden_states, prefix_sum, bank, weights, epsilons, self.num_valid_blocks, write)
    if write:
        self._count_write(rows)
    return result


def _mix(prefix_sum: Tensor, bank: Tensor, nvb: int, score_proj: Any, score_norm: Any) -> Tensor:
    weights = sys.modules[_MODULE].get_cw(score_proj, score_norm), None
    return read(prefix_sum, None, bank, weights, (score_norm.variance_epsilon, None), nvb, False)[0]


def _why_untimed(prefix_sum: Tensor, *args: Any, **kwargs: Any) -> str | None:
    if prefix_sum.dtype in HALVES and 2048 <= prefix_sum.shape[-1] <= 8192:
        return None
    return "the Hopper kernel takes 16-bit rows of 2048 to 8192"


def _why_forward_untimed(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> str | None:
    return _why_untimed(hidden_states)


FORWARD = Route("attention residuals", f"{_MODULE}.AttnResidual.forward", _forward, _why_forward_untimed)
# For the states that a draft model is given, and before an output norm that plait cannot fuse.
MIX = Route(FORWARD.name, f"{_MODULE}._mix_fused", _mix, _why_untimed)
ROUTES = (FORWARD, MIX)
