"""Chunked prefill of the delta rule: chooses tiles, allocates scratch, and launches `prepare` and then `scan`."""

from typing import NamedTuple

import torch

from plait.core.portable.descriptors import as_describable, describable, empty_describable
from plait.core.portable.launch import ceil_div, describe, padded, run
from plait.core.portable.ragged import count_requests, count_tiles
from plait.core.portable.views import view
from plait.delta.calls import PrefillCall
from plait.delta.portable.gates import gates_of, is_per_channel
from plait.delta.portable.prepare import Prepared, prepare_kernel
from plait.delta.portable.scan import scan_kernel
from plait.delta.portable.states import states_of

_MAX_KEY_DIM = 256
_STAGE_BYTES = 41 << 10  # of shared memory, for a chunk with up to 128 channels


class Tiles(NamedTuple):
    chunk: int  # tokens
    channel_slice: int  # channels of KDA's gate that `prepare` takes at a time
    prepare_warps: int
    prepare_stages: int
    rows: int  # of the state, for each program of the scan
    scan_warps: int
    scan_stages: int


def choose_tiles(call: PrefillCall) -> Tiles:
    gpu, block_k = describe(call.q.device), padded(call.k.shape[3], 16)
    block_v = padded(call.v.shape[3], 16)
    if call.q.dtype == torch.float32:  # without tensor cores, small chunks do the least arithmetic
        return Tiles(16, min(32, block_k), 4, 1, min(32, block_v), 4, 1)
    # One warp holds a whole chunk of 32, so `prepare` needs no barriers. That gains more than a longer chunk saves.
    widths = ceil_div(block_k, 128)
    rows = min(64 // widths, block_v)
    snapshot = 0 if call.chunk_states is None else rows * block_k * call.chunk_states.element_size()
    stages = min(3, (gpu.shared_memory - snapshot) // (widths * _STAGE_BYTES))
    return Tiles(32, 16, widths, 2, rows, 4, max(1, stages))


def _safe_block(call: PrefillCall, chunk: int) -> int:
    """The most tokens over which KDA's decay stays within exp(+-80) of its value at their middle."""
    strongest = 20.0 if call.lower_bound is None else -call.lower_bound
    return min(chunk, 32 if strongest <= 5 else 16 if strongest <= 10 else 8)


def why_not(call: PrefillCall) -> str | None:
    if call.k.shape[3] > _MAX_KEY_DIM:
        return f"the key size {call.k.shape[3]} is above the kernel's {_MAX_KEY_DIM}"
    return None


def _allocate(call: PrefillCall, tile_count: int, chunk: int, block_k: int) -> Prepared:
    tokens, per_channel = call.v.shape[:3], is_per_channel(call)
    tiles, parts = (tile_count, call.v.shape[2]), 1 if call.q.dtype == torch.float32 else 2
    return Prepared(
        scores=view(call.q.new_empty(*tokens, chunk)),
        writers=view(call.q.new_empty(*tokens, parts * block_k)),
        q=view(call.q.new_empty(*tokens, block_k) if per_channel else as_describable(call.q)),
        k=view(call.q.new_empty(*tokens, block_k) if per_channel else as_describable(call.k)),
        factors=view(call.q.new_empty(*tiles, 3, chunk, dtype=torch.float32)),
        decay=view(call.q.new_empty(*tiles, block_k, dtype=torch.float32)),
    )


def launch(call: PrefillCall) -> None:
    _, tokens, heads, value_dim = call.v.shape
    _, _, key_heads, key_dim = call.k.shape
    tiles, block_k, device = choose_tiles(call), padded(key_dim, 16), call.q.device
    requests, tile_count = count_requests(call.cu_seqlens, call.v), count_tiles(call.cu_seqlens, call.v, tiles.chunk)
    prepared = _allocate(call, tile_count, tiles.chunk, block_k)
    out = call.out if describable(call.out) else empty_describable(call.out)
    chunk_states = None if call.chunk_states is None else as_describable(call.chunk_states)
    sizes = {"HEADS": heads, "K": key_dim, "V": value_dim, "C": tiles.chunk, "BK": block_k}
    run(
        prepare_kernel,
        (tile_count * heads,),
        device,
        view(call.q),
        view(call.k),
        gates_of(call),
        view(out),
        view(call.cu_seqlens),
        prepared,
        call.scale,
        requests,
        tokens,
        GROUP=heads // key_heads,
        NORMALIZE=call.normalize_qk,
        SAFE=_safe_block(call, tiles.chunk),
        SLICE=tiles.channel_slice,
        num_warps=tiles.prepare_warps,
        num_stages=tiles.prepare_stages,
        **sizes,
    )
    run(
        scan_kernel,
        (requests * heads * ceil_div(value_dim, tiles.rows),),
        device,
        view(as_describable(call.v)),
        view(out),
        view(call.cu_seqlens),
        prepared,
        states_of(call._replace(chunk_states=chunk_states)),
        requests,
        tokens,
        0 if call.state is None else call.state.shape[0],
        call.pad_slot,
        0 if call.chunk_states is None else call.chunk_states.shape[0],
        GROUP=1 if is_per_channel(call) else heads // key_heads,
        BV=tiles.rows,
        STAGES=tiles.scan_stages,
        num_warps=tiles.scan_warps,
        **sizes,
    )
    for wanted, written in ((call.out, out), (call.chunk_states, chunk_states)):
        if wanted is not None and written is not None and written is not wanted:
            wanted.copy_(written)
