"""SGLang's fused attention residual."""

from numbers import Integral

import torch
from torch import Tensor

from plait.compat._errors import fail_as, on_behalf_of
from plait.core.checks import Dims, fail
from plait.residual.ops import attn_residual

_ALIASES = {"prefix": "prefix_sum", "score_weight": "cw", "norm_weight": "ow"}


def attn_res_fused_tma(
    prefix_sum: Tensor,
    bank: Tensor,
    cw: Tensor,
    ow: Tensor,
    out: Tensor,
    nvb: int,
    eps: float,
    *,
    write_prefix: bool = False,
) -> None:
    """Writes to `out` the normalised mix of `prefix_sum` [tokens, hidden] and the first `nvb` rows of `bank`.

    `write_prefix` also copies `prefix_sum` to `bank[:, nvb]`. Tensors are contiguous bf16, and `cw` may be fp32.
    """
    function = "attn_res_fused_tma"
    tensors = {"prefix_sum": prefix_sum, "bank": bank, "cw": cw, "ow": ow, "out": out}
    with on_behalf_of(function, {}, RuntimeError):
        ranks = {name: Dims(function).rank(name, x) for name, x in tensors.items()}
    if ranks["bank"] == 3 and isinstance(nvb, (int, Integral)) and not 0 <= nvb <= bank.shape[1] - write_prefix:
        fail(
            function,
            f"nvb must be in [0, {bank.shape[1] - write_prefix}], got {nvb}",
            f"it counts the valid rows of bank, which has {bank.shape[1]}; write_prefix needs a free row after them",
        )
    for name, x in tensors.items():
        if not x.is_contiguous() or not (x.dtype == torch.bfloat16 or (name == "cw" and x.dtype == torch.float32)):
            problem = f"{name} must be contiguous bfloat16, got {x.dtype} with strides {x.stride()}"
            fail_as(RuntimeError, function, problem, "plait.attn_residual takes any strides and float dtype")
    with on_behalf_of(function, _ALIASES, RuntimeError):
        attn_residual(prefix_sum, bank, cw, ow, nvb=nvb, eps=eps, write_prefix=write_prefix, out=out)
