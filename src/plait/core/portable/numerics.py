"""Arithmetic that is right on a GPU and in Triton's interpreter, whose own bf16 arithmetic is not."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from plait.core.portable.launch import INTERPRETED

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to nearest, ties to even. The interpreter would truncate."""
    if x.dtype == dtype:
        return x
    elif INTERPRETED and dtype == tl.bfloat16:
        wide = widen(x)
        bits = wide.to(tl.uint32, bitcast=True)
        rounded = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        return rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        return widen(x).to(dtype)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    """total + a @ b in fp32. fp32 operands keep all their bits."""
    if INTERPRETED or a.dtype == tl.float32:
        return tl.dot(widen(a), widen(b), total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def nearest_tf32(x: tl.tensor) -> tl.tensor:
    """Tensor cores would truncate, and such errors do not cancel."""
    return tl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def dot32(a: tl.tensor, b: tl.tensor, total: tl.tensor | None, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b for fp32 operands, of which NVIDIA's tensor cores keep 11 bits with "tf32" and 21 with "tf32x3"."""
    if INTERPRETED:
        return dot(a, b, total)
    elif cuda_capability_geq(8, 0):
        if PRECISION == "tf32":
            a, b = nearest_tf32(a), nearest_tf32(b)
        return tl.dot(a, b, total, input_precision=PRECISION)
    else:
        return dot(a, b, total)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1.0 / (1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # Near zero the closed form cancels, and a large soft cap would magnify its error.
    square = x * x
    return tl.where(square < 0.01, x * (1.0 + square * (square * (2 / 15) - 1 / 3)), 2.0 * sigmoid(2.0 * x) - 1.0)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + e) = 2 atanh(s), as a series. It is cheaper than a logarithm, and keeps the bits of a small e, which is
    # the whole decay of a head that forgets slowly.
    e = exp(-tl.abs(x))
    s = e / (2.0 + e)
    z = s * s
    return tl.maximum(x, 0.0) + s * (2.0 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11))))))
