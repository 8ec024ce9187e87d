"""From the arguments that every residual function shares to a checked call."""

import math
from numbers import Real

from torch import Tensor

from plait.core.checks import Dims, is_int
from plait.residual.calls import ResidualCall


def checked_nvb(dims: Dims, nvb: int, write_prefix: bool) -> int:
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


def checked_eps(dims: Dims, name: str, eps: float) -> float:
    if not isinstance(eps, (float, Real)) or not 0 <= eps < math.inf:
        dims.fail(f"{name} is {eps!r}, but must be a finite number, 0 or more", "pass the model's RMSNorm epsilon")
    return float(eps)


def check_hidden(dims: Dims, name: str, x: Tensor) -> None:
    if dims["hidden"] == 0:
        dims.fail(f"{name} has shape {list(x.shape)}, but hidden must be at least 1")


def checked_call(
    dims: Dims,
    prefix: Tensor,
    bank: Tensor,
    score_weight: Tensor,
    norm_weight: Tensor | None,
    *,
    nvb: int,
    eps: float,
    norm_eps: float | None = None,
    addend: Tensor | None = None,
    prefix_out: Tensor | None = None,
    write_prefix: bool = False,
    out: Tensor | None = None,
) -> ResidualCall:
    """The arguments are `attn_residual`'s. It allocates `out` if there is none, and leaves the other fields unused."""
    dims.check("prefix", prefix, "tokens hidden", fix="flatten the axes before the last into one")
    dims.check("bank", bank, "tokens rows hidden", (prefix.dtype,))
    dims.check("score_weight", score_weight, "hidden", fix="pass norm.weight * projection.weight.flatten()")
    dims.optional("norm_weight", norm_weight, "hidden")
    for name, tensor in (("addend", addend), ("prefix_out", prefix_out), ("out", out)):
        dims.optional(name, tensor, "tokens hidden", (prefix.dtype,))
    check_hidden(dims, "prefix", prefix)
    nvb = checked_nvb(dims, nvb, write_prefix)
    eps = checked_eps(dims, "eps", eps)
    norm_eps = eps if norm_eps is None else checked_eps(dims, "norm_eps", norm_eps)
    return ResidualCall(
        prefix=prefix,
        bank=bank,
        score_weight=score_weight,
        norm_weight=norm_weight,
        addend=addend,
        out=prefix.new_empty(prefix.shape) if out is None else out,
        prefix_out=prefix_out,
        nvb=nvb,
        write_prefix=bool(write_prefix),
        eps=eps,
        norm_eps=norm_eps,
        premixed=None,
        premixed_score=None,
        rows=[],
        score_factor=None,
        scale=1.0,
        scores=None,
        summands=[],
        copies=[],
    )
