"""Attention on Triton: chooses tiles and splits, and launches `flash` and then, if the keys were split, `merge`."""

from typing import NamedTuple

import torch

from plait.core.portable.descriptors import describable
from plait.core.portable.launch import ceil_div, describe, padded, run
from plait.core.portable.ragged import count_requests, count_tiles
from plait.core.portable.views import loose_view, view
from plait.softmax.calls import AttentionCall, MergeCall
from plait.softmax.options import FAR
from plait.softmax.portable import merge
from plait.softmax.portable.flash import Lengths, Results, flash_kernel
from plait.softmax.portable.pages import pages_of

_MAX_DIM = 256
_SPARE_SHARED_MEMORY = 2048  # for barriers and reductions
_DECODE_ROWS = 32  # up to this many rows a request, on average, the cache's bytes matter more than the arithmetic


class Tiles(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    descriptors: bool = False  # keys and values come by the copy engine


_LONG_STEP = Tiles(128, 128, 8, 3)  # its scores fit in registers only beside a narrow output and no pointers
_PREFILL = (Tiles(128, 64, 8, 3), Tiles(128, 64, 8, 2), Tiles(64, 64, 4, 2), Tiles(64, 32, 4, 2), Tiles(32, 16, 4, 2))
_DECODE = (Tiles(16, 64, 4, 3), Tiles(16, 32, 4, 3), Tiles(16, 16, 4, 3))
_PAGED_DECODE = tuple(tiles._replace(stages=5) for tiles in _DECODE)


def _key_blocks(dim: int) -> tuple[int, int]:
    """Two tiles that cover a head size, the second 0 if one does as well: 192 is 128 + 64."""
    whole = padded(dim, 16)
    rest = padded(dim - whole // 2, 16)
    return (whole // 2, rest) if rest < whole // 2 else (whole, 0)


def _capacity(call: AttentionCall) -> int:
    """The most keys that a request can have."""
    return min(call.k.shape[1] * (1 if call.page_table is None else call.page_table.shape[1]), FAR)


def choose_tiles(call: AttentionCall) -> Tiles:
    """The first of the tiles for this kind of call that fit in shared memory."""
    gpu, block_q = describe(call.q.device), sum(_key_blocks(call.q.shape[3]))
    block_v = padded(call.v.shape[3], 16)
    if call.q.dtype == torch.float32:
        return Tiles(16, 16 if block_q + block_v > 256 else 32, 4, 1)
    rows = call.q.shape[0] * call.q.shape[1] * (call.q.shape[2] // call.k.shape[2])
    decode = rows <= _DECODE_ROWS * count_requests(call.cu_seqlens_q, call.q)
    paged = call.page_table is not None and call.page_table.shape[1] > 1
    descriptors = gpu.copy_engine and not (decode or paged) and describable(call.k) and describable(call.v)

    def fits(tiles: Tiles) -> bool:
        buffers = tiles.stages
        if decode and paged:  # the page table's lookups take half of the stages
            buffers //= 2
        elif decode or gpu.capability < 90:  # products that read registers free their buffer a step sooner
            buffers -= 1
        scores = 0 if gpu.capability == 90 and not decode else tiles.rows * tiles.keys
        elements = tiles.rows * block_q + scores + max(1, buffers) * tiles.keys * (block_q + block_v)
        return 2 * elements + _SPARE_SHARED_MEMORY <= gpu.shared_memory

    options = _PAGED_DECODE if decode and paged else _DECODE if decode else _PREFILL
    if descriptors and gpu.capability == 90 and block_v <= 128:
        options = (_LONG_STEP, *options)
    return next(filter(fits, options), options[-1])._replace(descriptors=descriptors)


def choose_splits(call: AttentionCall, tiles: Tiles) -> int:
    """Splits the keys only as far as it takes to fill the GPU."""
    steps = ceil_div(_capacity(call), tiles.keys)
    if call.num_splits:
        return max(1, min(call.num_splits, steps, 1024))
    batch, tokens, heads, _ = call.q.shape
    kv_heads, requests = call.k.shape[2], count_requests(call.cu_seqlens_q, call.q)
    programs = kv_heads * max(1, requests, ceil_div(batch * tokens * heads // kv_heads, tiles.rows))
    return max(1, min(describe(call.q.device).processors // programs, steps // 4))


def why_not(call: AttentionCall) -> str | None:
    dim = max(call.q.shape[3], call.v.shape[3])
    return f"the head size {dim} is above the kernel's {_MAX_DIM}" if dim > _MAX_DIM else None


def launch(call: AttentionCall) -> None:
    _, tokens, heads, dim = call.q.shape
    kv_heads, value_dim = call.v.shape[2:]
    tiles, group = choose_tiles(call), heads // kv_heads
    splits, (block, block_rest) = choose_splits(call, tiles), _key_blocks(dim)
    split_outs = call.q.new_empty(splits if splits > 1 else 0, *call.out.shape, dtype=torch.float32)
    split_lses = split_outs.new_empty(split_outs.shape[:-1])
    lengths = (call.cu_seqlens_q, call.cu_seqlens_k, call.seqused_q, call.seqused_k, call.first_key)
    run(
        flash_kernel,
        (count_tiles(call.cu_seqlens_q, call.q, tiles.rows, group), kv_heads, splits),
        call.q.device,
        view(call.q),
        view(call.k),
        view(call.v),
        Lengths(*map(view, lengths)),
        None if call.page_table is None else pages_of(call.page_table, call.k),
        view(call.sinks),
        Results(view(call.out), loose_view(call.lse), view(split_outs), loose_view(split_lses)),
        call.scale,
        call.softcap or None,
        FAR if call.left is None else call.left,
        FAR if call.right is None else call.right,
        count_requests(call.cu_seqlens_q, call.q),
        tokens,
        _capacity(call),
        call.k.shape[0],
        GROUP=group,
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
        num_warps=tiles.warps,
    )
    if splits > 1:
        merge.launch(MergeCall(split_outs, split_lses, call.out, call.lse))
