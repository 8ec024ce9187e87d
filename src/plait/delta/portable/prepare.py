"""The part of a prefill that does not depend on the state. A program takes one chunk of one value head.

With G the running sum of g in the chunk, Gl its last row, and unit-length keys:

    A_ij = sum_c k_ic k_jc exp(G_ic - G_jc), j < i        P_ij: the same with q_i, j <= i
    T = (I + diag(beta) A)^-1
    scores = P T        writers = T^T (K * exp(Gl - G))        decay = exp(Gl)

Folding T into both products here, in fp16 operands and fp32 sums, matters when keys repeat: the updates T R then
nearly cancel, and rounding them to bf16 one by one would cost over 1% of the output. Keys are always scaled to unit
length, so fp16 holds them; without normalisation their lengths move into beta and P.

The writers never pass through a single 16-bit number. Rounding turns a repeated key a little, no later token corrects
what is written beside the key, and the error grows with the root of the length: to 4% in bf16 at 16,384 tokens.

The scan also needs Q * exp(G) and K * exp(G). It gets each as rows and a factor per row; GDN's rows are the inputs.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.numerics import LOG2_E, dot, exp, narrow, widen
from plait.core.portable.ragged import find_tile
from plait.core.portable.views import View, at, fetch, load, store, within
from plait.delta.portable.gates import NORM_EPS, Gates, bounded, log_decay, step_size

_G_SCALE = tl.constexpr(1024.0)  # lifts weak decays clear of fp16's subnormals; the strongest still fits


class Prepared(NamedTuple):
    scores: View | None  # [batch, tokens, heads, C]
    writers: View | None  # [batch, tokens, heads, parts * BK]: two 16-bit parts to be added, or one of fp32
    q: View | None  # KDA: decayed, [batch, tokens, heads, BK]. GDN: the input
    k: View | None
    factors: View | None  # [tiles, heads, 3, C]: for the rows of q, for those of k, and beta
    decay: View | None  # [tiles, heads, BK]


@triton.jit
def _parts(x: tl.tensor, dtype: tl.constexpr) -> tl.tuple:
    """Tensors of `dtype` that add up to x: x itself, or two of 16 bits."""
    if x.dtype == dtype:
        return (x,)
    else:  # masking finds the first without a round trip through the slow converter
        DROPPED: tl.constexpr = tl.float32.fp_mantissa_width - dtype.fp_mantissa_width
        most = (x.to(tl.int32, bitcast=True) & -(1 << DROPPED)).to(tl.float32, bitcast=True)
        return narrow(x - most, dtype), narrow(most, dtype)


@triton.jit
def _fine_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor | None) -> tl.tensor:
    """total + a @ b. An fp32 operand beside a 16-bit one goes in as two parts."""
    DTYPE: tl.constexpr = b.dtype if a.dtype == tl.float32 else a.dtype
    lefts, rights = _parts(a, DTYPE), _parts(b, DTYPE)
    for left in tl.static_range(len(lefts)):
        for right in tl.static_range(len(rights)):
            total = dot(lefts[left], rights[right], total)
    return total


@triton.jit
def _across_halves(SPAN: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """Selects (i, j) with i in the second half and j in the first half of one block of 2 * SPAN."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    return (i // SPAN == j // SPAN + 1) & (j // SPAN % 2 == 0)


@triton.jit
def _invert(lower: tl.tensor, dtype: tl.constexpr, C: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, by doubling the size of the inverted diagonal blocks. A power series fails on repeated keys."""
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    inverse = narrow(tl.where(_across_halves(1, C), -lower, tl.where(i == j, 1.0, 0.0)), dtype)
    negated = narrow(-lower, dtype)
    for level in tl.static_range(1, 6):
        if (1 << level) < C:
            corner = dot(narrow(dot(inverse, negated, None), dtype), inverse, None)
            inverse = tl.where(_across_halves(1 << level, C), narrow(corner, dtype), inverse)
    return inverse


@triton.jit
def _lengths(x: tl.tensor, NORMALIZE: tl.constexpr) -> tl.tuple:
    """(the factor that gives each row unit length, the length that it should then count as having)"""
    if x.dtype == tl.float32:
        squares = tl.sum(x * x, 1)
    else:  # tensor cores multiply all pairs of rows faster than other units square each
        index = tl.arange(0, x.shape[0])
        squares = tl.sum(tl.where(index[:, None] == index[None, :], dot(x, tl.trans(x), None), 0.0), 1)
    if NORMALIZE:
        return tl.rsqrt(squares + NORM_EPS), tl.full(squares.shape, 1.0, tl.float32)
    else:
        return tl.rsqrt(squares + 1e-30), tl.sqrt(squares + 1e-30)


@triton.jit
def _exponent(signs: tl.tensor, g: tl.tensor) -> tl.tensor:
    """Signed sums of g over tokens, base 2. Tensor cores do them far faster than a scan across threads."""
    return dot(signs.to(g.dtype), g, None) * (LOG2_E / _G_SCALE)


@triton.jit
def _add_channel_products(
    kk: tl.tensor,
    qk: tl.tensor,
    query: tl.tensor,
    key: tl.tensor,
    g: tl.tensor,
    SAFE: tl.constexpr,
    C: tl.constexpr,
) -> tl.tuple:
    """Adds some channels' share of KDA's A and P.

    A matmul needs exp(G_i - G_j) as exp(G_i - R) exp(R - G_j). Within blocks of SAFE tokens R is the block's middle,
    and the factors stay in range; entries above the diagonal may overflow: drop them. Further apart, R lies between
    j and i, so both factors are at most 1 and fp16 holds them.

    T takes differences along j, and with similar keys little else than the rounding of k_j would be left of them. So
    where the range needs bf16, k_j goes in as two parts.
    """
    WIDE_RANGE: tl.constexpr = tl.float32 if g.dtype == tl.float32 else tl.bfloat16
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    up_to_i = tl.where(j <= i, 1.0, 0.0)
    from_middle = _exponent(up_to_i - tl.where(j < i // SAFE * SAFE + SAFE // 2, 1.0, 0.0), g)
    rising, falling = tl.trans(key * tl.exp2(-from_middle)), tl.exp2(from_middle)
    near = i // SAFE == j // SAFE
    kk = tl.where(near, _fine_dot(narrow(key * falling, WIDE_RANGE), rising, kk), kk)
    qk = tl.where(near, _fine_dot(narrow(query * falling, WIDE_RANGE), rising, qk), qk)
    for level in tl.static_range(3):
        if (SAFE << level) < C:
            middle = i // (2 * SAFE << level) * (2 * SAFE << level) + (SAFE << level)
            factor = tl.exp2(_exponent(tl.abs(up_to_i - tl.where(j < middle, 1.0, 0.0)), g))
            faded = narrow(key * factor, g.dtype)
            far = _across_halves(SAFE << level, C)
            kk = tl.where(far, dot(faded, tl.trans(faded), kk), kk)
            qk = tl.where(far, dot(narrow(query * factor, g.dtype), tl.trans(faded), qk), qk)
    return kk, qk


@triton.jit
def _store_parts(pointers: tl.tensor, spacing: tl.constexpr, x: tl.tensor, mask: tl.tensor) -> None:
    parts = _parts(x, pointers.dtype.element_ty)
    for part in tl.static_range(len(parts)):
        tl.store(pointers + part * spacing, parts[part], mask)


@kernel
def prepare_kernel(
    q: View,
    k: View,
    gates: Gates,
    out: View,
    cu_seqlens: View | None,
    prepared: Prepared,
    scale: float,
    requests: int,
    tokens: int,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
    SAFE: tl.constexpr,
    C: tl.constexpr,
    BK: tl.constexpr,
    SLICE: tl.constexpr,
) -> None:
    PRECISE: tl.constexpr = tl.float32 if q.base.dtype.element_ty == tl.float32 else tl.float16
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    key_head, channels = head // GROUP, tl.arange(0, BK)[None, :]
    i, j = tl.arange(0, C)[:, None], tl.arange(0, C)[None, :]
    follow_previous_kernel()

    _, real, row, start, length, _, offset = find_tile(cu_seqlens, tile, requests, tokens, C, 1)
    if offset >= length:
        return
    token, present = start + offset + tl.arange(0, C), offset + tl.arange(0, C) < length
    rows, in_rows = token[:, None], present[:, None]
    if not real:
        for first in range(0, V, 16):
            columns = first + tl.arange(0, 16)[None, :]
            store(out, (row, rows, head, columns), tl.zeros([C, 16], tl.float32), in_rows & (columns < V))
        return

    query = fetch(q, (row, rows, key_head, channels), in_rows & within(channels, K))
    key = fetch(k, (row, rows, key_head, channels), in_rows & within(channels, K))
    beta = tl.where(present, step_size(gates, load(gates.beta, (row, token, head), present)), 0.0)
    if not gates.per_channel:
        g = log_decay(gates, load(gates.g, (row, token, head), present), head, 0, True)
    q_unit, q_length = _lengths(query, NORMALIZE)
    k_unit, k_length = _lengths(key, NORMALIZE)
    q_length *= scale

    if gates.per_channel:
        kk, qk = tl.zeros([C, C], tl.float32), tl.zeros([C, C], tl.float32)
        for first in range(0, BK, SLICE):
            some = first + tl.arange(0, SLICE)[None, :]
            inside = some < K if K < BK else tl.full([1, SLICE], 1, tl.int1)
            some_g = load(gates.g, (row, rows, head, some), in_rows & inside)
            some_q = load(q, (row, rows, key_head, some), in_rows & inside) * q_unit[:, None]
            some_k = load(k, (row, rows, key_head, some), in_rows & inside) * k_unit[:, None]
            some_g = bounded(log_decay(gates, some_g, head, some, inside))
            some_g = narrow(tl.where(in_rows, some_g * _G_SCALE, 0.0), PRECISE)
            kk, qk = _add_channel_products(kk, qk, some_q, some_k, some_g, SAFE, C)

            so_far = tl.exp2(_exponent(tl.where(j <= i, 1.0, 0.0), some_g))
            store(prepared.q, (row, rows, head, some), some_q * so_far, in_rows)
            store(prepared.k, (row, rows, head, some), some_k * so_far, in_rows)
            store(prepared.decay, (tile, head, some), exp(tl.sum(widen(some_g), 0, keep_dims=True) / _G_SCALE), None)
            # Until T is known, the gates wait in the rows that the writers will fill.
            tl.store(at(prepared.writers, (row, rows, head, some)).to(tl.pointer_type(PRECISE)), some_g, in_rows)
        qk, q_factor, k_factor = tl.where(j <= i, qk, 0.0), q_length, k_length
    else:
        g = tl.where(present, bounded(g), 0.0)
        summed, total = tl.cumsum(g, 0), tl.sum(g)
        q_factor, k_factor = q_unit * q_length * exp(summed), k_unit * k_length * exp(summed)
        store(prepared.decay, (tile, head, tl.arange(0, BK)), exp(total) + tl.zeros([BK], tl.float32), None)
        between = tl.where(j <= i, exp(summed[:, None] - summed[None, :]), 0.0) * k_unit[None, :]
        kk = dot(key, tl.trans(key), None) * between * k_unit[:, None]
        qk = dot(query, tl.trans(key), None) * between * q_unit[:, None]

    beta *= k_length
    store(prepared.factors, (tile, head, 0, tl.arange(0, C)), q_factor, None)
    store(prepared.factors, (tile, head, 1, tl.arange(0, C)), k_factor, None)
    store(prepared.factors, (tile, head, 2, tl.arange(0, C)), beta, None)
    qk = narrow(qk, PRECISE)
    inverse = _invert(tl.where(j < i, kk * (beta * k_length)[:, None], 0.0), PRECISE, C)
    store(prepared.scores, (row, rows, head, j), dot(qk, inverse, None) * q_length[:, None], in_rows)
    if gates.per_channel:
        tl.debug_barrier()
        for first in range(0, BK, SLICE):
            some = first + tl.arange(0, SLICE)[None, :]
            inside = some < K if K < BK else tl.full([1, SLICE], 1, tl.int1)
            cells = at(prepared.writers, (row, rows, head, some))
            some_g = tl.load(cells.to(tl.pointer_type(PRECISE)), in_rows, other=0)
            some_k = load(k, (row, rows, key_head, some), in_rows & inside) * k_unit[:, None]
            some_k *= tl.exp2(_exponent(tl.where(j > i, 1.0, 0.0), some_g))
            _store_parts(cells, BK, _fine_dot(tl.trans(inverse), some_k, None), in_rows)
    else:
        fading = (k_unit * exp(total - summed))[:, None]
        if key.dtype == tl.bfloat16:  # the cheaper way, but fp16 lacks the range for it
            writers = _fine_dot(tl.trans(widen(inverse) * fading), key, None)
        else:
            writers = _fine_dot(tl.trans(inverse), widen(key) * fading, None)
        _store_parts(at(prepared.writers, (row, rows, head, channels)), BK, writers, in_rows)
