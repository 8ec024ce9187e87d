"""The gated norm that comes after the delta rule: its public function, and the general form that a drop-in calls."""

from typing import Literal

from torch import Tensor

from plait.core.checks import Dims
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.delta import checks
from plait.delta.calls import NormCall
from plait.delta.eager import norm

_NORM = Op(
    "gated_norm",
    NormCall,
    writes=("out",),
    in_place=(("out", "x"),),
    eager=norm.launch,
    portable="plait.delta.portable.norm",
)
_AXES = {2: "tokens dim", 3: "tokens heads dim", 4: "batch tokens heads dim"}


@shortcut
def gated_norm(
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    activation: Literal["silu", "sigmoid"] = "silu",
    out: Tensor | None = None,
) -> Tensor:
    """RMSNorm of x over its last axis, times `weight` [dim] and the activation of z. Returns `out`, like x.

    x and z have the same shape, of two to four axes. Qwen uses SiLU with eps 1e-6, and Kimi a sigmoid with 1e-5.
    `out` may be x.
    """
    dims = Dims("gated_norm")
    rank = dims.rank("x", x)
    if rank not in _AXES:
        dims.fail(f"x has shape {list(x.shape)}, but must have two to four axes", "reshape x and z to [tokens, dim]")
    dims.check("x", x, _AXES[rank])
    checks.check_not_empty(dims, "x", "dim")
    dims.check("z", z, _AXES[rank], fix="pass z.view(x.shape)")
    dims.check("weight", weight, "dim", fix="the norm is per head, so x must end in [heads, dim]")
    dims.optional("out", out, _AXES[rank], (x.dtype,))
    eps, silu = checks.check_norm_options(dims, "", eps, activation)

    result = x.new_empty(x.shape) if out is None else out
    x, z, out = [tensor[(None,) * (4 - rank)] for tensor in (x, z, result)]
    _NORM(NormCall(x, z, weight, None, out, eps, silu, centered=False, gate_first=False))
    return result


def grouped_norm(
    x: Tensor,
    z: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    *,
    eps: float,
    activation: Literal["silu", "sigmoid"],
    centered: bool,
    gate_first: bool,
) -> Tensor:
    """`gated_norm` on [outer, inner, groups, group_size], with a weight and a bias of [groups, group_size].

    `centered` makes it a LayerNorm. With `gate_first` the gate scales x, and not the result.
    """
    dims = Dims("grouped_norm")
    dims.check("x", x, "outer inner groups group_size")
    dims.optional("z", z, "outer inner groups group_size")
    dims.check("weight", weight, "groups group_size")
    dims.optional("bias", bias, "groups group_size")
    eps, silu = checks.check_norm_options(dims, "", eps, activation)
    if dims["groups"] == 1:  # a tile's rows then share one load
        weight, bias = weight[0], None if bias is None else bias[0]

    out = x.new_empty(x.shape)
    _NORM(NormCall(x, z, weight, bias, out, eps, silu, centered, gate_first))
    return out
