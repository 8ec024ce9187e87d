"""The delta rule one token at a time. A warp keeps some rows of one head's state in registers through a request.

Both reads use the decayed state A = S * exp(g), so neither waits for the update:

    d = beta (v - A k)        o = A q + d (k . q)        S' = A + d k^T

The floor is the state's traffic: one read, one write if the pool is updated, and one for each snapshot.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from plait.core.backend import is_batch_invariant
from plait.core.portable.launch import ceil_div, describe, follow_previous_kernel, kernel, padded, run
from plait.core.portable.numerics import exp, narrow, widen
from plait.core.portable.ragged import count_requests, request_span
from plait.core.portable.views import View, fetch, load, loose_view, pool_view, store, view, within
from plait.delta.dropin_calls import RecurrentCall
from plait.delta.portable.gates import Gates, gates_of, log_decay, step_size, unit
from plait.delta.portable.slots import filler, find_slot

_MAX_KEY_DIM = 1024
_AT_ONCE = tl.constexpr(32)  # parents checked, or tokens filled, at a time


class Ring(NamedTuple):
    v: View | None
    k: View | None
    g: View | None
    beta: View | None
    length: tl.constexpr


@triton.jit
def _fetch_token(
    q: View, k: View, v: View, gates: Gates, tile: tl.tuple, token: tl.tuple, wanted: tl.tensor
) -> tl.tuple:
    """(q, k, v, g, beta), untouched so that nothing waits for them yet."""
    head, key_head, rows, in_v, channels, in_k = tile
    if gates.per_channel:
        g = fetch(gates.g, token + (head, channels), wanted & in_k)
    else:
        g = fetch(gates.g, token + (head,), wanted)
    query = fetch(q, token + (key_head, channels), wanted & in_k)
    key = fetch(k, token + (key_head, channels), wanted & in_k)
    return query, key, fetch(v, token + (head, rows), wanted & in_v), g, fetch(gates.beta, token + (head,), wanted)


@triton.jit
def _log_decay(gates: Gates, x: tl.tensor, rate: tl.tensor, softplus_shape: tl.tuple | None) -> tl.tensor:
    """For x = g + dt_bias. `gates` has neither that nor A_log, which are loaded once and not for every token."""
    if gates.lower_bound is not None:
        return log_decay(gates, rate * x, None, None, None)
    elif softplus_shape is None:
        return rate * log_decay(gates, x, None, None, None)
    else:
        sharpness, threshold = softplus_shape
        curved = log_decay(gates, sharpness * x, None, None, None) / sharpness
        return rate * tl.where(sharpness * x > threshold, -x, curved)


@triton.jit
def _parents_come_first(parents: View, request: tl.tensor, length: tl.tensor) -> tl.tensor:
    faults = tl.zeros([_AT_ONCE], tl.int32)
    for first in range(1, length, _AT_ONCE):
        drafts = first + tl.arange(0, _AT_ONCE)
        parent = fetch(parents, (request, drafts), drafts < length)
        faults |= ((parent < 0) | (parent >= drafts)).to(tl.int32)
    return tl.max(faults) == 0


@triton.jit
def _record(ring: Ring, gates: Gates, tile: tl.tuple, place: tl.tuple, values: tl.tuple, GROUP: tl.constexpr) -> None:
    head, key_head, rows, in_v, channels, in_k = tile
    slot, step, first_rows = place
    key, value, g, beta = values
    store(ring.v, (slot, head, step, rows), value, in_v)
    if first_rows:
        store(ring.k, (slot, key_head, step, channels), key, in_k & (head % GROUP == 0))
        store(ring.beta, (slot, head, step), beta, None)
        if gates.per_channel:
            store(ring.g, (slot, head, step, channels), g, in_k)
        else:
            store(ring.g, (slot, head, step), g, None)


@kernel
def _recurrent_kernel(
    q: View,
    k: View,
    v: View,
    gates: Gates,
    A_log: View,
    dt_bias: View,
    softplus_shape: tl.tuple | None,  # (sharpness, threshold)
    out: View,
    pool: View | None,
    slots: View | None,
    cu_seqlens: View | None,
    snapshots: View | None,
    snapshot_rows: View | None,
    parents: View | None,
    ring: Ring | None,
    scale: float,
    requests: int,
    tokens: int,
    pool_size: int,
    buffer_rows: int,
    buffer_steps: int,  # the tokens that both the snapshots and the parents have room for
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    NORMALIZE: tl.constexpr,
    UPDATE: tl.constexpr,
    BK: tl.constexpr,
    BV: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (V + BV - 1) // BV
    part, head = tl.program_id(0) % TILES, tl.program_id(0) // TILES % HEADS
    request = tl.program_id(0) // (TILES * HEADS)
    # Four channels to a thread whatever the dtype, or a 16-bit state is shuffled into the vectors' layout and back.
    channels, rows = tl.max_contiguous(tl.arange(0, BK), 4)[None, :], part * BV + tl.arange(0, BV)
    in_k, in_v = within(channels, K), rows < V if V % BV else tl.full([BV], 1, tl.int1)
    tile = (head, head // GROUP, rows, in_v, channels, in_k)
    cells, in_state = (head, rows[:, None], channels), in_v[:, None] & in_k
    follow_previous_kernel()

    # The state and the first token are on their way while the boundaries are checked against the earlier ones.
    slot, padding, owned = find_slot(slots, request, pool_size, -1)
    log_rate = fetch(A_log, (head,), None)
    if gates.per_channel:
        bias = fetch(dt_bias, (head, channels), in_k)
    else:
        bias = fetch(dt_bias, (head,), None)
    if snapshots is not None:
        buffer_row, unstored, stored = find_slot(snapshot_rows, request, buffer_rows, -1)
    if cu_seqlens is None:
        opening, present = (request, 0), tokens > 0
    else:
        claimed = fetch(cu_seqlens, (request,), None)
        opening = (0, claimed)
        present = (claimed >= 0) & (claimed < tokens) & (claimed < fetch(cu_seqlens, (request + 1,), None))
    ahead = _fetch_token(q, k, v, gates, tile, opening, present)
    if pool is None:
        state = tl.zeros([BV, BK], tl.float32)
    else:
        state = fetch(pool, (slot,) + cells, owned & present & in_state)
    row, start, length, sound = request_span(cu_seqlens, request, requests, tokens)
    sound &= padding | owned
    if snapshots is not None:
        sound &= unstored | (stored & (length <= buffer_steps))
    if parents is not None:
        sound &= _parents_come_first(parents, request, tl.where(sound & stored, length, 0))

    state, bias, rate, parent = widen(state), widen(bias), exp(widen(log_rate)), -1
    for step in range(tl.where(sound, length, 0)):
        query, key, value, g, beta = widen(ahead[0]), widen(ahead[1]), widen(ahead[2]), widen(ahead[3]), widen(ahead[4])
        if parents is not None and snapshots is not None:
            if stored & (step > 0):
                if parent == step - 1:
                    state = widen(narrow(state, snapshots.base.dtype.element_ty))
                else:
                    tl.debug_barrier()  # another thread may have stored the element
                    state = load(snapshots, (buffer_row, parent) + cells, in_state)
            parent = fetch(parents, (request, step + 1), stored & (step + 1 < length)).to(tl.int32)
        ahead = _fetch_token(q, k, v, gates, tile, (row, start + step + 1), step + 1 < length)
        g, beta = _log_decay(gates, g + bias, rate, softplus_shape), step_size(gates, beta)
        if ring is not None:
            if owned & (step < ring.length):
                _record(ring, gates, tile, (slot, step, part == 0), (key, value, g, beta), GROUP)
        query, key = unit(query, NORMALIZE), unit(key, NORMALIZE)
        state *= exp(g)
        update = beta * (value - tl.sum(state * key, 1))
        answer = tl.sum(state * query, 1) + update * tl.sum(key * query, 1)
        state += update[:, None] * key
        if snapshots is not None:
            store(snapshots, (buffer_row, step) + cells, state, stored & in_state)
        store(out, (row, start + step, head, rows), scale * answer, in_v)
    if UPDATE:
        store(pool, (slot,) + cells, state, sound & owned & (length > 0) & in_state)

    # The first and last requests also answer for the tokens that belong to none.
    end = start + length
    low, high = tl.where(request == 0, 0, start), tl.where(request == requests - 1, tokens, end)
    if (low < start) | (end < high) | (sound == 0):
        for first in range(low, high, _AT_ONCE):
            places = first + tl.arange(0, _AT_ONCE)[:, None]
            spare = (places < start) | (places >= end)
            blank = tl.zeros([_AT_ONCE, BV], tl.float32) + filler(spare)
            store(out, (row, places, head, rows[None, :]), blank, (places < high) & (spare | (sound == 0)) & in_v)


def choose_rows(call: RecurrentCall) -> int:
    """The rows of a state that one warp takes. More of them share a token's gates and norms, but leave fewer warps."""
    batch, tokens, heads, value_dim = call.v.shape
    requests, rows = count_requests(call.cu_seqlens, call.q), max(1, 2048 // padded(call.k.shape[3], 16))
    per_processor = requests * heads * ceil_div(value_dim, rows) / describe(call.q.device).processors
    if not is_batch_invariant():  # each choice compiles its own sums
        if call.parents is not None and call.g.dim() == 3 and per_processor <= 32:
            rows = ceil_div(rows, 2)  # a GDN tree waits for its parents' states: 5 to 14% faster on an H200
        elif per_processor <= 3:  # some schedulers would have no warp, and only latency counts
            rows = ceil_div(rows, 4)
        elif per_processor > 16 and call.snapshots is None and batch * tokens > 2 * requests:
            rows *= 2  # arithmetic is the limit
    return min(rows, padded(value_dim))


def why_not(call: RecurrentCall) -> str | None:
    if call.k.shape[3] > _MAX_KEY_DIM:
        return f"the key size {call.k.shape[3]} is above the kernel's {_MAX_KEY_DIM}"
    return None


def _ring_of(call: RecurrentCall) -> Ring | None:
    if call.ring_v is None:
        return None
    buffers = view(call.ring_v), view(call.ring_k), view(call.ring_g), view(call.ring_beta)
    return Ring(*buffers, tl.constexpr(call.ring_v.shape[2]))


def launch(call: RecurrentCall) -> None:
    _, tokens, heads, value_dim = call.v.shape
    _, _, key_heads, key_dim = call.k.shape
    requests, rows = count_requests(call.cu_seqlens, call.q), choose_rows(call)
    if requests == 0 or tokens == 0:
        call.out.zero_()
        return
    buffer_rows, buffer_steps = (0, 0) if call.snapshots is None else call.snapshots.shape[:2]
    run(
        _recurrent_kernel,
        (requests * heads * ceil_div(value_dim, rows),),
        call.q.device,
        view(call.q),
        view(call.k),
        view(call.v),
        gates_of(call.as_prefill()._replace(A_log=None, dt_bias=None)),
        view(call.A_log),
        view(call.dt_bias),
        None if call.softplus_beta is None else (call.softplus_beta, call.softplus_threshold),
        view(call.out),
        None if call.state is None else pool_view(call.state),
        view(call.slots),
        view(call.cu_seqlens),
        None if call.snapshots is None else pool_view(call.snapshots),
        view(call.snapshot_rows),
        loose_view(call.parents),
        _ring_of(call),
        call.scale,
        requests,
        tokens,
        0 if call.state is None else call.state.shape[0],
        buffer_rows,
        buffer_steps if call.parents is None else min(buffer_steps, call.parents.shape[1]),
        HEADS=heads,
        GROUP=heads // key_heads,
        K=key_dim,
        V=value_dim,
        NORMALIZE=call.normalize_qk,
        UPDATE=call.update_state and call.state is not None,
        BK=padded(key_dim, 16),
        BV=rows,
        num_warps=1,
        num_stages=1,
    )
