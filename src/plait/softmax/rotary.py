"""Rotary embedding of a step's queries and new keys. Only the drop-ins call it."""

from typing import NamedTuple

from torch import Tensor

from plait.core.checks import FLOATS, INDICES, Dims, fail
from plait.core.op import Op
from plait.core.ragged import Span, read_spans
from plait.softmax import checks


class Rotary(NamedTuple):
    """Pair i of a token at position p turns by the angle of `cos[p, i]` and `sin[p, i]`. Later channels stay.

    Pair i is channels 2 i and 2 i + 1 if `interleaved`, and otherwise i and i + pairs. Key t of request n is at
    position `starts[n] + t`. So is query t if `queries_advance`, and otherwise all its queries are at `starts[n]`.
    """

    cos: Tensor
    sin: Tensor
    starts: Tensor
    interleaved: bool
    queries_advance: bool


class RotaryCall(NamedTuple):
    q: Tensor  # [batch, tokens, heads, dim], with a batch of 1 if packed
    k: Tensor
    q_out: Tensor
    k_out: Tensor
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    cos: Tensor
    sin: Tensor
    starts: Tensor
    interleaved: bool
    queries_advance: bool


def _read_positions(call: RotaryCall, x: Tensor, name: str, advances: bool) -> list[tuple[Span, slice]]:
    """Each request's tokens in x, and its rows of the tables. `name` is the field with x's boundaries."""
    spans, rows = read_spans("rotary", name, getattr(call, name), x), call.cos.shape[0]
    found = []
    for request, (span, first) in enumerate(zip(spans, call.starts.tolist(), strict=True)):
        if span.start == span.end:
            continue
        end = first + (span.end - span.start if advances else 1)
        if first < 0 or end > rows:
            problem = f"request {request} is at positions {first} to {end - 1}, but cos and sin have {rows} rows"
            fail("rotary", problem, "check starts, or give the tables a row for every position")
        found.append((span, slice(first, end)))
    return found


def _read_both(call: RotaryCall) -> tuple[list[tuple[Span, slice]], ...]:
    queries = _read_positions(call, call.q, "cu_seqlens_q", call.queries_advance)
    return queries, _read_positions(call, call.k, "cu_seqlens_k", True)


def _eager(call: RotaryCall) -> None:
    pairs = call.cos.shape[1]
    if call.interleaved:
        firsts, seconds = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        firsts, seconds = slice(0, pairs), slice(pairs, 2 * pairs)
    for x, out, requests in zip((call.q, call.k), (call.q_out, call.k_out), _read_both(call), strict=True):
        out.copy_(x)
        for (row, start, end), positions in requests:
            cos, sin = call.cos[positions, None].float(), call.sin[positions, None].float()
            a, b = x[row, start:end, :, firsts].float(), x[row, start:end, :, seconds].float()
            out[row, start:end, :, firsts] = a * cos - b * sin
            out[row, start:end, :, seconds] = a * sin + b * cos


_ROTARY = Op(
    "rotary",
    RotaryCall,
    writes=("q_out", "k_out"),
    eager=_eager,
    portable="plait.softmax.portable.rotary",
    check_values=_read_both,
)


def rotate(
    q: Tensor, k: Tensor, rotary: Rotary, *, cu_seqlens_q: Tensor | None = None, cu_seqlens_k: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns rotated copies of q and k, each dense or packed as in `attention`. Rows of no request are only copied.

    The tables are [positions, pairs] in any float dtype. Where positions are not checked, a request that leaves the
    tables gets NaN.
    """
    dims = Dims("rotary")
    checks.check_queries(dims, q, cu_seqlens_q)
    checks.check_keys(dims, k, k, "cu_seqlens_k", cu_seqlens_k, FLOATS)
    fix = "pass a row for each position, with one entry for each pair of channels"
    dims.check("cos", rotary.cos, "positions pairs", fix=fix)
    dims.check("sin", rotary.sin, "positions pairs", fix=fix)
    dims.check("starts", rotary.starts, "requests", INDICES, "pass the position of each request's first token")
    if 2 * dims["pairs"] > dims["dim"]:
        dims.fail(f"cos has {dims['pairs']} columns, but a head of size {dims['dim']} has fewer pairs", fix)

    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    q_in, k_in, q_view, k_view = (x.unsqueeze(0) if x.dim() == 3 else x for x in (q, k, q_out, k_out))
    tables, flags = (rotary.cos, rotary.sin, rotary.starts), (bool(rotary.interleaved), bool(rotary.queries_advance))
    _ROTARY(RotaryCall(q_in, k_in, q_view, k_view, cu_seqlens_q, cu_seqlens_k, *tables, *flags))
    return q_out, k_out
