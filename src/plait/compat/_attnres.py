"""FLA's attention residual, whose rows are separate tensors."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor

from plait.core.checks import Dims, fail
from plait.core.shortcut import shortcut
from plait.residual.checks import check_hidden, checked_call, checked_eps
from plait.residual.ops import MIX

_FUNCTION = "fused_attnres"


def _check_residuals(dims: Dims, residuals: Sequence[Tensor]) -> None:
    first = residuals[0]
    if dims.rank("residuals[0]", first) == 0:
        dims.fail("residuals[0] has shape [], but must be [..., hidden]")
    axes = " ".join([f"axis_{axis}" for axis in range(first.dim() - 1)] + ["hidden"])
    dims.check("residuals[0]", first, axes)
    for index, x in enumerate(residuals):
        dims.check(f"residuals[{index}]", x, axes, (first.dtype,))
    check_hidden(dims, "residuals[0]", first)


def _as_rows(x: Tensor) -> Tensor:
    """[tokens, hidden], which is a view unless x's own rows are strided or its leading axes do not flatten."""
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


@shortcut
def fused_attnres(
    query: Tensor,
    residuals: Sequence[Tensor],
    rms_weight: Tensor,
    output_rms_weight: Tensor | None = None,
    rms_eps: float = 1e-6,
    scale: float = 1.0,
    return_weights: bool = False,
    checkpoint_level: int = 1,
) -> Tensor | tuple[Tensor, Tensor]:
    """Mixes `residuals`, each [..., hidden], by the softmax of their RMS-normalised products with `query * rms_weight`.

    `query` is [hidden] or [hidden, 1], and `scale` multiplies the scores. With `output_rms_weight` the mix is
    RMS-normalised too. Returns a new tensor, or with `return_weights` also the fp32 softmax, [len(residuals), ...].
    """
    if len(residuals) == 0:
        fail(_FUNCTION, "residuals must contain at least one source", "pass the prefix as one of them")
    if checkpoint_level not in (0, 1):
        fail(_FUNCTION, f"checkpoint_level must be 0 or 1, got {checkpoint_level}", "leave it out: it is for training")
    dims = Dims(_FUNCTION)
    _check_residuals(dims, residuals)
    if dims.rank("query", query) == 2 and 1 in query.shape:  # a Linear's weight is [1, hidden]
        query = query.flatten()
    dims.check("query", query, "hidden", fix="pass [hidden] or [hidden, 1]")
    dims.check("rms_weight", rms_weight, "hidden")
    dims.optional("output_rms_weight", output_rms_weight, "hidden")
    if not isinstance(scale, (float, Real)) or not -math.inf < scale < math.inf:
        dims.fail(f"scale is {scale!r}, but must be a finite number")
    eps = checked_eps(dims, "rms_eps", rms_eps)

    shape, (*rows, prefix) = residuals[0].shape, [_as_rows(x) for x in residuals]
    no_bank = prefix.new_empty(prefix.shape[0], 0, prefix.shape[1])
    scores = prefix.new_empty(len(residuals), prefix.shape[0], dtype=torch.float32) if return_weights else None
    call = checked_call(dims, prefix, no_bank, query, output_rms_weight, nvb=0, eps=eps)
    MIX(call._replace(rows=rows, score_factor=rms_weight, scale=float(scale), scores=scores))
    out = call.out.view(shape)
    return out if scores is None else (out, scores.softmax(0).view(len(residuals), *shape[:-1]))
