"""Converts to and from e4m3: a sign, four bits of exponent with a bias of 7, three of mantissa, and 0x7F for NaN.

Kernels get such a tensor as bytes, since Triton has no e4m3 type on Ampere and AMD's own format differs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from plait.core.portable.launch import INTERPRETED
from plait.core.portable.numerics import narrow
from plait.core.portable.views import View, view
from plait.softmax.options import E4M3, E4M3_MAX

_MAX, _LEAST_NORMAL, _NAN = tl.constexpr(E4M3_MAX), tl.constexpr(2.0**-6), tl.constexpr(0x7F)


def stored_view(x: Tensor) -> View | None:
    """For keys and values, which may be e4m3."""
    return view(x.view(torch.uint8) if x.dtype == E4M3 else x)


@triton.jit
def _half_from_bits(codes: tl.tensor) -> tl.tensor:
    wide = codes.to(tl.uint16)
    size = wide & 0x7F
    # In the places of fp16's fields, normal and subnormal numbers alike are too small by the biases' difference.
    half = ((wide & 0x80) << 8) | tl.where(size == _NAN, 0x7E00, size << 7).to(tl.uint16)
    return half.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def decode(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Keys or values in `dtype`, which holds every e4m3 number exactly. Those that have it already pass through."""
    if stored.dtype == dtype:
        return stored
    elif INTERPRETED:
        return narrow(_half_from_bits(stored), dtype)
    elif cuda_capability_geq(8, 9):  # by way of fp16: straight to bf16, Triton 3.6 emits what Ada cannot run
        return narrow(stored.to(tl.float8e4nv, bitcast=True).to(tl.float16), dtype)
    else:
        return narrow(_half_from_bits(stored), dtype)


@triton.jit
def encode(x: tl.tensor) -> tl.tensor:
    """The bytes of the e4m3 numbers nearest to fp32 ones, with ties to even."""
    size = tl.minimum(tl.abs(x), _MAX)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - ((127 - 7) << 3)
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 0xF  # the sum's last bit is worth one subnormal step
    code = tl.where(x == x, tl.where(size < _LEAST_NORMAL, subnormal, normal), _NAN)
    return (code | ((x.to(tl.int32, bitcast=True) >> 24) & 0x80)).to(tl.uint8)
