"""SGLang's two gated norms, which share a name: Qwen3.5 calls one, and Qwen3-Next and Kimi the other."""

from typing import Any

from torch import Tensor

from plait.compat.sglang import rms_norm_gated
from plait.core.shortcut import shortcut
from plait.delta.norm import gated_norm
from plait.hosts.sglang.route import HALVES, KERNELS, Route


@shortcut
def _norm_in_place(
    x: Tensor,
    g: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    activation: str = "swish",
    residual: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Tensor:
    if weight is None or bias is not None or residual is not None or prenorm:
        raise NotImplementedError("the norm must have a weight, and no bias or residual")
    if activation not in ("swish", "silu", "sigmoid") or not x.is_contiguous() or x.numel() != g.numel():
        raise NotImplementedError("the norm must have a contiguous x, and a SiLU or sigmoid gate of the same size")
    rows = x.view(g.shape)  # g may be some columns of a projection, which only a copy could flatten
    gated_norm(rows, g, weight, eps=eps, activation="sigmoid" if activation == "sigmoid" else "silu", out=rows)
    return x


def _why_untimed(x: Tensor, *args: Any, **kwargs: Any) -> str | None:
    return None if x.dtype in HALVES and x.shape[-1] == 128 else "only 16-bit heads of size 128 have been timed"


COPYING = Route(
    "gated norms", f"{KERNELS}.fla.layernorm_gated.rms_norm_gated", rms_norm_gated, _why_untimed, ("triton",)
)
IN_PLACE = Route(
    COPYING.name, f"{KERNELS}.fla.fused_norm_gate.rms_norm_gated", _norm_in_place, _why_untimed, ("triton",)
)
ROUTES = (COPYING, IN_PLACE)
