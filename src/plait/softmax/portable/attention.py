"""Attention on Triton: chooses tiles and splits, and launches `flash` and then, if the keys were split, `merge`."""

from typing import NamedTuple

import torch

from plait.core.backend import is_batch_invariant
from plait.core.portable.descriptors import describable
from plait.core.portable.launch import ceil_div, describe, padded, run
from plait.core.portable.ragged import count_requests, count_tiles
from plait.core.portable.views import loose_view, view
from plait.softmax.calls import AttentionCall, MergeCall
from plait.softmax.options import E4M3, FAR
from plait.softmax.portable import merge
from plait.softmax.portable.flash import Results, flash_kernel
from plait.softmax.portable.fp8 import stored_view
from plait.softmax.portable.pages import pages_of
from plait.softmax.portable.segments import SEGMENT_STEPS, merge_segments_kernel
from plait.softmax.portable.spans import Lengths

_MAX_DIM, _MAX_VALUE_DIM = 256, 512
_SPARE_SHARED_MEMORY = 2048  # for barriers and reductions
_DECODE_ROWS = 32  # up to this many rows a request, on average, the cache's bytes matter more than the arithmetic
_MAX_SEGMENTS = 32  # bounds the scratch of batch-invariant mode, which a large batch needs as much as a small one


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    descriptors: bool = False  # keys and values come by the copy engine


_LONG_STEP = Tiles(128, 128, 8, 3)  # its scores fit in registers only beside a narrow output and no pointers
_PREFILL = (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 2), Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 16, 4, 2))
_DECODE = (Tiles(16, 64, 4, 3), Tiles(16, 32, 4, 3), Tiles(16, 16, 4, 3))
# For values above 256, whose output fits in registers only for a decode's rows.
_WIDE = (Tiles(16, 64, 8, 3), *_DECODE[1:], Tiles(16, 16, 4, 2))


def _key_blocks(dim: int) -> tuple[int, int]:
    """Two tiles that cover a head size, the second 0 if one does as well: 192 is 128 + 64."""
    whole = padded(dim, 16)
    rest = padded(dim - whole // 2, 16)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def _group(call: AttentionCall) -> int:
    return call.q.shape[2] // call.k.shape[2]


def choose_tiles(call: AttentionCall, decode: bool) -> Tiles:
    """The first of the tiles for this kind of call that fit in shared memory."""
    gpu, block_k = describe(call.q.device), sum(_key_blocks(call.q.shape[3]))
    block_v = padded(call.v.shape[3], 16)
    if call.q.dtype == torch.float32:
        return Tiles(16, 16 if block_k + block_v > 256 else 32, 4, 1)
    paged = call.page_table is not None and call.page_table.shape[1] > 1
    wide, fp8 = block_v > _MAX_DIM, call.k.dtype == E4M3
    # With qv, a prefill's products may need a second copy of the values. Wide ones get its budget even without it,
    # which is also the room for the extra step that AMD buffers.
    latent = wide or call.qv is not None
    decode, block_q = decode or latent, block_k + block_v if latent else block_k
    descriptors = gpu.copy_engine and not (decode or paged or fp8) and describable(call.k) and describable(call.v)
    if call.page_table is not None and is_batch_invariant():  # the table's width follows the longest request
        descriptors = False

    def fits(tiles: Tiles) -> bool:
        buffers = tiles.stages
        if decode and paged:  # the page table's lookups take half of the stages
            buffers //= 2
        elif decode or gpu.capability < 90:  # products that read registers free their buffer a step sooner
            buffers -= 1
        scores = 0 if gpu.capability == 90 and not decode else tiles.rows * tiles.keys
        elements = tiles.rows * block_q + scores + max(1, buffers) * tiles.keys * (block_k + block_v)
        return 2 * elements + _SPARE_SHARED_MEMORY <= gpu.shared_memory

    options: tuple[Tiles, ...] = _WIDE if wide else _DECODE if decode else _PREFILL
    if decode and paged:
        options = tuple(tiles._replace(stages=2 * tiles.stages - 1) for tiles in options)
    if descriptors and gpu.capability == 90 and block_v <= 128:
        options = (_LONG_STEP, *options)
    return next(filter(fits, options), options[-1])._replace(descriptors=descriptors)


def choose_splits(call: AttentionCall, tiles: Tiles) -> int:
    """Splits the keys only as far as it takes to fill the GPU."""
    steps = ceil_div(call.capacity, tiles.keys)
    if call.num_splits:
        return max(1, min(call.num_splits, steps, 1024))
    batch, tokens, heads, _ = call.q.shape
    kv_heads, requests = call.k.shape[2], count_requests(call.cu_seqlens_q, call.q)
    programs = kv_heads * max(1, requests, ceil_div(batch * tokens * heads // kv_heads, tiles.rows))
    return max(1, min(describe(call.q.device).processors // programs, steps // 4))


def why_not(call: AttentionCall) -> str | None:
    dim, value_dim = call.q.shape[3], call.v.shape[3]
    if dim > _MAX_DIM:
        return f"the head size {dim} is above the kernel's {_MAX_DIM}"
    return f"the value size {value_dim} is above the kernel's {_MAX_VALUE_DIM}" if value_dim > _MAX_VALUE_DIM else None


def _launch_flash(
    call: AttentionCall, tiles: Tiles, tile_count: int, splits: int, results: Results, short: int = 0, segments: int = 0
) -> None:
    _, tokens, _, dim = call.q.shape
    kv_heads, value_dim = call.v.shape[2:]
    block, block_rest = _key_blocks(dim)
    lengths = (call.cu_seqlens_q, call.cu_seqlens_k, call.seqused_q, call.seqused_k, call.first_key)
    run(
        flash_kernel,
        (tile_count, kv_heads, splits),
        call.q.device,
        view(call.q),
        stored_view(call.k),
        stored_view(call.v),
        Lengths(*map(view, lengths)),
        None if call.page_table is None else pages_of(call.page_table, call.k),
        view(call.sinks),
        view(call.qv),
        loose_view(call.k_scale),
        loose_view(call.v_scale),
        results,
        call.scale,
        call.softcap or None,
        FAR if call.left is None else call.left,
        FAR if call.right is None else call.right,
        count_requests(call.cu_seqlens_q, call.q),
        tokens,
        call.capacity,
        call.k.shape[0],
        GROUP=_group(call),
        CHUNK=call.chunk,
        POSITIVE_SCALE=call.scale > 0,
        D=dim,
        DV=value_dim,
        BM=tiles.rows,
        BN=tiles.keys,
        BD=block,
        BD_REST=block_rest,
        BDV=padded(value_dim, 16),
        STAGES=tiles.stages,
        TMA=tiles.descriptors,
        SHORT=short,
        SEGMENTS=segments,
        num_warps=tiles.warps,
    )


def _launch_whole(call: AttentionCall, tiles: Tiles, splits: int, short: int = 0) -> None:
    """Every row of the batch, less the first `short` of each request that uses no more."""
    split_outs = call.q.new_empty(splits if splits > 1 else 0, *call.out.shape, dtype=torch.float32)
    split_lses = split_outs.new_empty(split_outs.shape[:-1])
    results = Results(view(call.out), loose_view(call.lse), view(split_outs), loose_view(split_lses), None)
    _launch_flash(call, tiles, count_tiles(call.cu_seqlens_q, call.q, tiles.rows, _group(call)), splits, results, short)
    if splits > 1:
        merge.launch(MergeCall(split_outs, split_lses, call.out, call.lse))


def _launch_short(call: AttentionCall, short: int) -> None:
    """The requests of at most `short` queries, in segments that do not depend on the batch."""
    batch, tokens, heads, value_dim = call.out.shape
    tiles, requests = choose_tiles(call, _group(call) <= _DECODE_ROWS), count_requests(call.cu_seqlens_q, call.q)
    segments = min(call.num_splits or ceil_div(describe(call.q.device).processors, call.k.shape[2]), _MAX_SEGMENTS)
    possible = max(1, min(segments, ceil_div(call.capacity, SEGMENT_STEPS.value * tiles.keys)))
    rows, columns = min(batch * tokens, requests * short), padded(value_dim, 16)
    outs = call.q.new_empty(possible if possible > 1 else 0, rows, heads, columns, dtype=torch.float32)
    lses, counts = outs.new_empty(outs.shape[:-1]), outs.new_empty(rows, heads, dtype=torch.int32)
    results = Results(view(call.out), loose_view(call.lse), view(outs), loose_view(lses), loose_view(counts))
    tile_count = requests * ceil_div(min(tokens, short) * _group(call), tiles.rows)
    programs = min(possible, choose_splits(call._replace(num_splits=0), tiles))
    _launch_flash(call, tiles, tile_count, programs, results, short, segments)
    run(
        merge_segments_kernel,
        (requests if possible > 1 else 0, heads),
        call.q.device,
        results.split_outs,
        results.split_lses,
        results.segment_counts,
        results.out,
        results.lse,
        view(call.cu_seqlens_q),
        requests,
        tokens,
        SHORT=short,
        DIM=value_dim,
        COLUMNS=columns,
        num_warps=1,
        num_stages=1,
    )


def launch(call: AttentionCall) -> None:
    batch, tokens = call.q.shape[:2]
    if not is_batch_invariant():
        decode = batch * tokens * _group(call) <= _DECODE_ROWS * count_requests(call.cu_seqlens_q, call.q)
        tiles = choose_tiles(call, decode)
        _launch_whole(call, tiles, choose_splits(call, tiles))
        return
    short = max(1, _DECODE_ROWS // max(1, _group(call)))
    _launch_short(call, short)
    if tokens > short or call.cu_seqlens_q is not None:  # a packed batch may have rows of no request
        _launch_whole(call, choose_tiles(call, decode=False), 1, short)
