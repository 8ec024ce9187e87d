"""Verify on Hopper, with the formulas of `portable/verify.py`. A block of four warps takes one head of one request.

While the state is on its way, each draft has a share of the threads, which take it through the convolution and the
gates and pair it with earlier drafts and the ring, in fp32. Tensor cores then read the state against all keys and
queries, straight from shared memory. Last, a thread takes one row, and solves for its drafts one after the other.

The state comes in halves. They share one stage, so that more blocks fit a processor, unless the batch is small.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
)

from plait.core.hopper.primitives import (
    column_index,
    for_columns,
    for_rows,
    kernel,
    pick,
    relabel,
    row_index,
    start_pointer_copy,
    swizzled,
    sync_warps,
)
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.numerics import LOG2_E, exp, nearest_tf32
from plait.core.portable.views import View, at, load, store
from plait.delta.hopper.records import BY_CHANNEL, live_bits, load_records, piece, shared_copy
from plait.delta.hopper.stages import D
from plait.delta.hopper.tiles import prefetch_rows
from plait.delta.portable.gates import Gates, bounded, load_log_decay, step_size, unit
from plait.delta.portable.layer import Convolution, OutputNorm, inverse_rms, load_drafts, norm_gain
from plait.delta.portable.paths import trace_paths
from plait.delta.portable.records import Cursors, Records, find_cursor, store_decays
from plait.delta.portable.slots import filler, find_slot, guess_slot

_HALF = gl.constexpr(D.value // 2)  # the rows of one product


@gluon.constexpr_function
def _by_draft(drafts: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 4], [drafts // 4, 128 // drafts], [4, 1], [1, 0])


@gluon.jit
def _ask_for_half(
    tile: gl.shared_memory_descriptor, pool: View, slot: gl.tensor, head: gl.tensor, HALF: gl.constexpr
) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 128 // tile.dtype.primitive_bitwidth], [4, 8], [4, 1], [1, 0])
    cells = at(pool, (slot, head, HALF * _HALF)) + (row_index(_HALF, LAYOUT) * D + column_index(D, LAYOUT))
    start_pointer_copy(tile, cells)
    async_copy.commit_group()


@gluon.jit
def _load_tokens(
    qkv: gl.tuple, conv: Convolution, kept: View | None, tree: gl.tuple, parents: View | None, places: gl.tuple
) -> gl.tuple:
    draft, key_head, channels, owns_key = places[0]
    every_draft, head, rows = places[1]
    return (
        load_drafts(qkv[0], conv, kept, 0, tree, parents, draft, key_head, channels, D, owns_key),
        load_drafts(qkv[1], conv, kept, 1, tree, parents, draft, key_head, channels, D, owns_key),
        load_drafts(qkv[2], conv, kept, 2, tree, parents, every_draft, head, rows, D, True),
    )


@gluon.jit
def _read_half(tile: gl.shared_memory_descriptor, probes: gl.shared_memory_descriptor) -> gl.tensor:
    """Half of the state's rows times the probes, in tf32."""
    COLUMNS: gl.constexpr = probes.shape[0]
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 8])
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()
    zeros = gl.zeros([_HALF, COLUMNS], gl.float32, PRODUCT)
    if tile.dtype == gl.float32:
        return warpgroup_mma(tile, probes.permute((1, 0)), zeros, use_acc=False)
    else:
        rows = tile.load(gl.DotOperandLayout(0, PRODUCT, 1)).to(gl.float32)
        return warpgroup_mma(rows, probes.permute((1, 0)), zeros, use_acc=False)


@gluon.jit
def _by_channel(top: gl.tensor, bottom: gl.tensor, N: gl.constexpr) -> gl.tuple:
    """The two halves' products, as (the keys', the queries'), each [N, D]."""
    both = gl.join(top, bottom).permute([1, 2, 0]).reshape([N, 2, D]).permute([0, 2, 1])
    keys, queries = gl.split(gl.convert_layout(both, gl.BlockedLayout([1, 1, 2], [1, 32, 1], [1, 4, 1], [2, 1, 0])))
    return relabel(keys, BY_CHANNEL), relabel(queries, BY_CHANNEL)


@gluon.jit
def _pair_with(
    shares: gl.tuple, key: gl.tensor, query: gl.tensor, earlier: gl.tensor, place: gl.tensor, follows: gl.tensor
) -> gl.tuple:
    """Puts each draft's products with `earlier` in column `place` of `shares`, if it `follows` that token."""
    LAYOUT: gl.constexpr = key.type.layout
    chosen = (column_index(shares[0].shape[1], LAYOUT) == place) & follows
    key_share, query_share = gl.sum(key * earlier, 1)[:, None], gl.sum(query * earlier, 1)[:, None]
    return gl.where(chosen, key_share, shares[0]), gl.where(chosen, query_share, shares[1])


@gluon.jit
def _row(x: gl.tensor, PLACE: gl.constexpr) -> gl.tensor:
    return pick(x, row_index(x.shape[0], BY_CHANNEL) == PLACE, 0)[None, :]


@gluon.jit
def _column(transposed: gl.shared_memory_descriptor, PLACE: gl.constexpr) -> gl.tensor:
    return for_rows(piece(transposed, transposed.shape[1], PLACE), BY_CHANNEL)


@kernel
def tree_kernel(
    q: View,
    k: View,
    v: View,
    gates: Gates,
    out: View,
    pool: View,
    slots: View | None,
    ring: Records,
    cursors: Cursors,
    conv: Convolution,
    norm: OutputNorm,
    scale: float,
    pool_size: int,
    pad_slot: int,
    parents: View | None,
    drafts: Records,
    paths: View,
    kept: View | None,
    length: int,
    early_blocks: int,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    NORMALIZE: gl.constexpr,
    N: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    DTYPE: gl.constexpr = pool.base.dtype.element_ty
    BY_DRAFT: gl.constexpr = _by_draft(N)
    request, head = gl.program_id(0) // HEADS, gl.program_id(0) % HEADS
    key_head, owns_key = head // GROUP, head % GROUP == 0
    draft, channels = row_index(N, BY_DRAFT), column_index(D, BY_DRAFT)
    every_draft, rows = row_index(N, BY_CHANNEL), column_index(D, BY_CHANNEL)
    present, wanted = draft < length, every_draft < length
    stages = gl.allocate_shared_memory(DTYPE, [STAGES, _HALF, D], swizzled(D, DTYPE.primitive_bitwidth))
    if gl.program_id(0) < early_blocks:
        guess, inside = guess_slot(slots, request, pool_size)
        prefetch_rows(pool, (guess, head, 0), inside, STAGES * _HALF, False)
    follow_previous_kernel()

    slot, padding, owned = find_slot(slots, request, pool_size, pad_slot)
    tree = (request, slot, request, 0, length)
    places = (draft, key_head, channels, owns_key), (every_draft, head, rows)
    # Above the branch, so that these loads do not wait for the slot and the cursor. A convolution's have to.
    if conv.width == 0:
        query, key, value = _load_tokens((q, k, v), conv, kept, tree, parents, places)
    g = load_log_decay(gates, (request, draft), head, present, channels, True)
    beta = step_size(gates, load(gates.beta, (request, draft, head), present))
    path, ordered = trace_paths(parents, request, draft, length, N)
    cursor, ready, _ = find_cursor(cursors, request, slot, owned, 0)
    if owned:
        _ask_for_half(stages.index(0), pool, slot, head, 0)
    ready &= ordered
    gl.store(at(paths, (request, draft)), gl.where(ready, path, 0), present & (head == 0))
    # Gluon cannot compile a return that is never reached.
    if (slots is not None or parents is not None or ring.block) and not ready:
        async_copy.wait_group(0)
        store(
            out, (request, every_draft, head, rows), gl.zeros([N, D], gl.float32, BY_CHANNEL) + filler(padding), wanted
        )
        return

    if conv.width:
        query, key, value = _load_tokens((q, k, v), conv, kept, tree, parents, places)
    if ring.block:
        live = live_bits(ring, cursor)
        past_d, faded, since = load_records(ring, (slot, head, key_head), live, rows, 0.0)
        ring_w, reach = shared_copy(faded), shared_copy(exp(since))
    query, key = unit(query, NORMALIZE), unit(key, NORMALIZE)
    store(drafts.k, (request, key_head, draft, channels), key, present & owns_key)
    store_decays(drafts, (request, head, draft), g, present, channels, True)

    # Only now, or it would hold up the small loads.
    if STAGES == 2:
        _ask_for_half(stages.index(1), pool, slot, head, 1)
    else:
        prefetch_rows(pool, (slot, head, _HALF), True, _HALF, False)
    G_SIZE: gl.constexpr = g.shape[1]
    all_g, all_keys, all_beta = shared_copy(bounded(g) * LOG2_E), shared_copy(key), shared_copy(beta)
    sums = gl.zeros_like(g)
    for earlier in gl.static_range(N):
        sums += gl.where((path >> earlier & 1) != 0, for_columns(piece(all_g, G_SIZE, earlier), BY_DRAFT), 0.0)
    all_sums, zeros = shared_copy(sums), gl.zeros([N, N], gl.float32, BY_DRAFT)
    shares = (zeros, zeros)
    for earlier in range(length):
        decay = gl.exp2(sums - for_columns(piece(all_sums, G_SIZE, earlier), BY_DRAFT))
        faded_key = for_columns(piece(all_keys, D, earlier), BY_DRAFT) * decay
        shares = _pair_with(shares, key, query, faded_key, earlier, (path >> earlier & 1) != 0)
    overlaps = shared_copy(gl.where(column_index(N, BY_DRAFT) == draft, 0.0, -beta * shares[0]).permute([1, 0]))
    answers = shared_copy(shares[1].permute([1, 0]))
    query, key = query * gl.exp2(sums), key * gl.exp2(sums)
    if ring.block:
        ring_zeros = gl.zeros([N, ring.block], gl.float32, BY_DRAFT)
        ring_shares = (ring_zeros, ring_zeros)
        for record in range(ring.block - cursor, ring.block):
            ring_shares = _pair_with(
                ring_shares, key, query, for_columns(piece(ring_w, D, record), BY_DRAFT), record, True
            )
        key_shares, query_shares = (
            shared_copy(ring_shares[0].permute([1, 0])),
            shared_copy(ring_shares[1].permute([1, 0])),
        )
        query, key = query * reach.load(BY_DRAFT), key * reach.load(BY_DRAFT)

    stacked = nearest_tf32(gl.join(key, query).permute([0, 2, 1]).reshape([2 * N, D]))
    probes = gl.allocate_shared_memory(gl.float32, [2 * N, D], swizzled(D, 32), stacked)
    top = _read_half(stages.index(0), probes)
    if STAGES == 1:
        sync_warps()
        _ask_for_half(stages.index(0), pool, slot, head, 1)
    output = gl.zeros([N, D], gl.float32, BY_CHANNEL)
    if ring.block:
        for record in gl.static_range(1, ring.block):
            value -= _column(key_shares, record) * _row(past_d, record)
            output += _column(query_shares, record) * _row(past_d, record)
    if norm.z is not None:
        gain = norm_gain(norm, (request, every_draft, head), rows, True, wanted)
    recalled, answer = _by_channel(top, _read_half(stages.index(STAGES - 1), probes), N)

    updates, output = all_beta.load(BY_CHANNEL) * (value - recalled), output + answer
    for earlier in gl.static_range(N):
        update = _row(updates, earlier)
        updates += _column(overlaps, earlier) * update
        output += _column(answers, earlier) * update
    store(drafts.d, (request, head, every_draft, rows), updates, wanted)
    output *= scale
    if norm.z is not None:
        output *= inverse_rms(norm, gl.sum(output * output, 1)[:, None], D) * gain
    store(out, (request, every_draft, head, rows), output, wanted)
