"""FlashAttention's FP8 inputs, as the native ops take them: FP8 keys and values beside 16-bit queries."""

from typing import NamedTuple

import torch
from torch import Tensor

from plait.compat._errors import fail_as, refuse
from plait.compat._flash.ranks import Activations
from plait.core.checks import Dims, dtype_name
from plait.softmax import checks
from plait.softmax.options import E4M3

_OTHER_FORMATS = (torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


class Descales(NamedTuple):
    """An FP8 tensor stands for itself times its descale, which is fp32 [requests, kv_heads]."""

    q: Tensor | None = None
    k: Tensor | None = None
    v: Tensor | None = None


def is_fp8(x: Tensor | None) -> bool:
    return isinstance(x, Tensor) and x.dtype == E4M3


def widened(x: Tensor) -> Tensor:
    """bf16 holds every e4m3 value exactly, and is the dtype of FlashAttention's output for FP8."""
    return x.to(torch.bfloat16) if is_fp8(x) else x


def widen_queries(function: str, x: Activations, descales: Descales) -> Activations:
    for name, tensor in (("q", x.q), ("k", x.k), ("v", x.v)):
        if tensor.dtype in _OTHER_FORMATS:
            problem = f"FP8 as {dtype_name(tensor.dtype)} is not supported, and {name} has that dtype"
            fail_as(NotImplementedError, function, problem, "quantise to torch.float8_e4m3fn")
    if x.k.dtype != E4M3:
        fix = "descales are for keys and values in float8_e4m3fn, so pass None with any others"
        refuse(function, fix, q_descale=descales.q, k_descale=descales.k, v_descale=descales.v)
        return x
    if x.qv is not None:  # its part of the score shares v's scale with the output, so nothing can be folded into that
        refuse(function, "beside qv, multiply it into bf16 copies of q and qv", q_descale=descales.q)
    return Activations(widened(x.q), x.k, x.v, None if x.qv is None else widened(x.qv), x.out, x.grouped)


def score_scale(function: str, x: Activations, cu_seqlens_q: Tensor | None, descales: Descales) -> Tensor | None:
    """Both descales multiply the score, so `k_scale` can carry q's as well."""
    if descales.q is None:
        return descales.k
    dims = Dims(function)
    checks.check_queries(dims, x.q, cu_seqlens_q)
    dims.bind("kv_heads", x.k.shape[-2], "k")
    q_descale = checks.expand_scale(dims, "q_descale", descales.q, "k", x.k)
    k_descale = checks.expand_scale(dims, "k_descale", descales.k, "k", x.k)
    return q_descale if q_descale is None or k_descale is None else q_descale * k_descale
