"""Steps that a pool does not hold yet: the records (d, k, g) of a replay ring or of drafts, and a ring's cursors.

With G the running sum of g, and w_j = k_j * exp(G_last - G_j), the state after the records is S * exp(G_last) + D^T W.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from plait.core.portable.launch import padded
from plait.core.portable.numerics import exp
from plait.core.portable.views import View, fetch, load, loose_view, pool_view, store, view
from plait.delta.calls import MAX_DRAFTS, CommitCall, CursorCall, DecodeCall, VerifyCall
from plait.delta.portable.gates import bounded


class Records(NamedTuple):
    d: View | None
    k: View | None
    g: View | None
    block: tl.constexpr  # a tile that holds them all, or 0 if there are none
    per_channel: tl.constexpr


class Cursors(NamedTuple):
    position: View | None
    flush: View | None
    length: tl.constexpr  # the ring's L
    per_request: tl.constexpr


_MAX_KEY_DIM, _MAX_OPERAND_ELEMENTS = 256, 8192
_NO_RECORDS = Records(None, None, None, tl.constexpr(0), tl.constexpr(False))


def ring_length(call: DecodeCall | VerifyCall | CommitCall) -> int:
    return 0 if call.ring_d is None else call.ring_d.shape[2]


def why_not_multiply(call: VerifyCall | CommitCall) -> str | None:
    """For kernels that hold all the records as an operand of a product."""
    records, key_dim = ring_length(call), call.state.shape[3]
    if padded(records, MAX_DRAFTS) * padded(key_dim, 64) > _MAX_OPERAND_ELEMENTS or key_dim > _MAX_KEY_DIM:
        return (
            f"the kernel takes keys of size up to {_MAX_KEY_DIM} and rings of up to {_MAX_OPERAND_ELEMENTS} key "
            f"elements, not {records} keys of size {key_dim}"
        )
    return None


def ring_of(call: DecodeCall | VerifyCall | CommitCall, least_block: int = 1) -> Records:
    if call.ring_d is None or call.ring_k is None or call.ring_g is None:
        return _NO_RECORDS
    views = pool_view(call.ring_d), pool_view(call.ring_k), pool_view(call.ring_g)
    return Records(*views, tl.constexpr(padded(ring_length(call), least_block)), tl.constexpr(call.ring_g.dim() == 4))


def drafts_of(call: VerifyCall | CommitCall, block: int = MAX_DRAFTS) -> Records:
    if call.drafts_g is None:
        return _NO_RECORDS
    per_channel = call.drafts_g.dim() == 4
    g = view(call.drafts_g) if per_channel else loose_view(call.drafts_g)
    return Records(view(call.drafts_d), view(call.drafts_k), g, tl.constexpr(block), tl.constexpr(per_channel))


def cursors_of(call: DecodeCall | VerifyCall | CommitCall | CursorCall) -> Cursors:
    flush: Tensor | None = getattr(call, "ring_flush", None)
    length = call.records if isinstance(call, CursorCall) else ring_length(call)
    return Cursors(view(call.ring_cursor), view(flush), tl.constexpr(length), tl.constexpr(call.ring_per_request))


@triton.jit
def cursor_index(cursors: Cursors, request: tl.tensor, slot: tl.tensor) -> tl.tuple:
    if cursors.per_request:
        return (request,)
    else:
        return (slot,)


@triton.jit
def find_cursor(cursors: Cursors, request: tl.tensor, slot: tl.tensor, owned: tl.tensor, steps: tl.tensor) -> tl.tuple:
    """(cursor, whether it and the slot are in range, whether `steps` more go to the pool and not to the ring)"""
    if cursors.position is None:
        return 0, owned, True
    else:
        cursor = fetch(cursors.position, cursor_index(cursors, request, slot), owned)
        flush = cursor + steps >= cursors.length
        if cursors.flush is not None:
            flush |= fetch(cursors.flush, (request,), None) != 0
        return cursor.to(tl.int32), owned & (cursor >= 0) & (cursor < cursors.length), flush


@triton.jit
def load_decays(records: Records, index: tl.tuple, mask: tl.tensor, channels: tl.tensor, in_k: tl.tensor) -> tl.tensor:
    if records.per_channel:
        return load(records.g, index + (channels,), mask & in_k)
    else:
        return load(records.g, index, mask)


@triton.jit
def store_decays(
    records: Records, index: tl.tuple, g: tl.tensor, mask: tl.tensor, channels: tl.tensor, in_k: tl.tensor
) -> None:
    if records.per_channel:
        store(records.g, index + (channels,), g, mask & in_k)
    else:
        store(records.g, index, g, mask)


@triton.jit
def faded_keys(records: Records, place: tl.tuple, live: tl.tensor, later: tl.tensor) -> tl.tuple:
    """(W, G_last) of the `live` records [block, 1], both with the log decay `later` of what follows them."""
    row, head, key_head, channels, in_k = place
    positions = tl.arange(0, records.block)[:, None]
    g = bounded(load_decays(records, (row, head, positions), live, channels, in_k))
    keys = load(records.k, (row, key_head, positions, channels), live & in_k)
    total = tl.sum(g, 0, keep_dims=True) + later
    return keys * exp(total - tl.cumsum(g, 0)), total
