"""The public attention-residual function."""

import math
from numbers import Real

from torch import Tensor

from plait.core.checks import Dims, is_int
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.residual import eager
from plait.residual.calls import ResidualCall

_RESIDUAL = Op(
    "attn_residual",
    ResidualCall,
    writes=("bank", "out", "prefix_out"),
    eager=eager.mix,
    portable="plait.residual.portable.mix",
    in_place=(("out", "prefix"), ("out", "addend"), ("prefix_out", "prefix"), ("prefix_out", "addend")),
)


def _checked_nvb(dims: Dims, nvb: int, write_prefix: bool) -> int:
    if not is_int(nvb):
        dims.fail(f"nvb must be an int, got {type(nvb).__name__}", "keep the count of written bank rows on the host")
    rows = dims["rows"]
    if not 0 <= nvb <= rows:
        dims.fail(
            f"nvb is {nvb}, but must be from 0 to the bank's {rows} rows",
            "pass the number of rows written so far, in a bank with a row for every block",
        )
    if write_prefix and nvb == rows:
        dims.fail(
            f"write_prefix stores the prefix in bank[:, {nvb}], but the bank has only {rows} rows",
            "allocate a bank with a row for every block",
        )
    return int(nvb)


def _checked_eps(dims: Dims, name: str, eps: float) -> float:
    if not isinstance(eps, (float, Real)) or not 0 <= eps < math.inf:
        dims.fail(f"{name} is {eps!r}, but must be a finite number, 0 or more", "pass the model's RMSNorm epsilon")
    return float(eps)


@shortcut
def attn_residual(
    prefix: Tensor,
    bank: Tensor,
    score_weight: Tensor,
    norm_weight: Tensor | None = None,
    *,
    nvb: int,
    eps: float = 1e-6,
    norm_eps: float | None = None,
    addend: Tensor | None = None,
    prefix_out: Tensor | None = None,
    write_prefix: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Mixes each token's first `nvb` bank rows and its prefix by softmax, in one pass. Returns `out`, like prefix.

    prefix is [tokens, hidden] and bank [tokens, rows, hidden], both bf16, fp16 or fp32. A row's score is its
    RMS-normalised dot product with `score_weight` [hidden]. With `norm_weight` [hidden] the mix is RMS-normalised too,
    using `norm_eps`, which defaults to `eps`.

    `addend` is first added to the prefix, and the sum rounded to its dtype. That prefix is also stored in `prefix_out`
    if given, and in `bank[:, nvb]` with `write_prefix`. `out` or `prefix_out` may be `prefix` or `addend` itself.
    """
    dims = Dims("attn_residual")
    dims.check("prefix", prefix, "tokens hidden", fix="flatten the axes before the last into one")
    dims.check("bank", bank, "tokens rows hidden", (prefix.dtype,))
    dims.check("score_weight", score_weight, "hidden", fix="pass norm.weight * projection.weight.flatten()")
    dims.optional("norm_weight", norm_weight, "hidden")
    for name, tensor in (("addend", addend), ("prefix_out", prefix_out), ("out", out)):
        dims.optional(name, tensor, "tokens hidden", (prefix.dtype,))
    if dims["hidden"] == 0:
        dims.fail(f"prefix has shape {list(prefix.shape)}, but hidden must be at least 1")
    nvb = _checked_nvb(dims, nvb, write_prefix)
    eps = _checked_eps(dims, "eps", eps)
    norm_eps = eps if norm_eps is None else _checked_eps(dims, "norm_eps", norm_eps)
    if out is None:
        out = prefix.new_empty(prefix.shape)
    tensors = prefix, bank, score_weight, norm_weight, addend, out, prefix_out
    _RESIDUAL(ResidualCall(*tensors, nvb, bool(write_prefix), eps, norm_eps))
    return out
