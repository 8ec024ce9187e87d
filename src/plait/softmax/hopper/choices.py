"""Which calls the Hopper kernels take, which of the two takes a request, and with what tiles."""

import math
from typing import NamedTuple

import torch

from plait.core.backend import is_batch_invariant
from plait.core.portable.descriptors import describable
from plait.core.portable.launch import ceil_div, padded
from plait.core.portable.ragged import count_requests, count_tiles
from plait.softmax.calls import AttentionCall
from plait.softmax.hopper.chains import CHAIN_LEAVES
from plait.softmax.hopper.forms import Form, Registers
from plait.softmax.hopper.segments import SHORT_ROWS
from plait.softmax.options import FAR

HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
LATENT_SIZES = (64, 512)
WIDE_ROWS, _LEAST_ROWS = 128, 8
_LEAVES = 4
_TILE_MEMORY = 224 << 10  # of 227 KB; the rest is for barriers, jobs and reductions
_MOSTLY_SHORT = 64  # queries for each request, on average
_LEAST_BOX = 16  # rows


class Pass(NamedTuple):
    """A launch with tiles of so many rows, for the requests that use from `least` to `most` queries."""

    rows: int
    least: int
    most: int


def _group(call: AttentionCall) -> int:
    return call.q.shape[2] // call.k.shape[2]


def _is_fp8(call: AttentionCall) -> bool:
    return call.k.element_size() == 1


def why_not(call: AttentionCall) -> str | None:
    sizes = call.q.shape[3], call.v.shape[3]
    if call.q.dtype == torch.float32:
        return "q is fp32, and the kernel takes bf16 and fp16"
    if call.qv is not None and sizes != LATENT_SIZES:
        return f"with qv the head sizes are {sizes}, and the kernel takes {LATENT_SIZES}"
    if call.qv is None and sizes not in HEAD_SIZES:
        return f"the head sizes are {sizes}, and the kernel takes {', '.join(map(str, HEAD_SIZES))}"
    if call.scale <= 0 or min(call.left or 0, call.right or 0) < 0:
        return "the kernel takes only a positive scale, and no negative side of a window"
    for name in ("q", "qv", "k", "v", "out"):
        if (x := getattr(call, name)) is not None and not (x.numel() and describable(x)):
            return f"{name} is empty, or its rows are not contiguous and aligned to 16 elements"
    if call.q.shape[1] * _group(call) > FAR:
        return "the kernel counts a batch's rows in 32 bits"
    if call.qv is not None and not _narrow_can_count(call, *choose_kernels(call)):
        return "with qv the kernel counts a batch's steps in 32 bits"
    return None


def all_tiles(call: AttentionCall, rows: int) -> int:
    return count_tiles(call.cu_seqlens_q, call.q, rows, _group(call)) * call.k.shape[2]


def short_tiles(call: AttentionCall, rows: int) -> int:
    """The most tiles that hold the queries of short requests."""
    for_each = ceil_div(max(SHORT_ROWS.value, _group(call)), rows) * call.k.shape[2]
    return min(count_requests(call.cu_seqlens_q, call.q) * for_each, all_tiles(call, rows))


def _narrow_can_count(call: AttentionCall, rows: int, most: int) -> bool:
    live = all_tiles(call, rows) if most == FAR else short_tiles(call, rows)
    return live * (call.capacity // 64 + 2) + all_tiles(call, rows) < FAR


def _form(call: AttentionCall, rows: int, keys: int, slots: tuple[int, int, int]) -> Form:
    group, dim, value_dim, page_size = call.compiled_sizes
    paging = None if call.page_table is None else page_size
    return Form(group, dim, value_dim, call.qv is not None, _is_fp8(call), call.chunk, paging, rows, keys, 1, *slots)


def wide_form(call: AttentionCall) -> Form:
    """128 keys a step, if they fit. Spare memory goes to an outbox, then to values, and then to queries."""
    dim, value_dim, fp8 = call.q.shape[3], call.v.shape[3], _is_fp8(call)
    query_bytes, key_bytes = WIDE_ROWS * dim, (dim + value_dim) * (4 + fp8)  # a group's, and a key's in two slots
    keys = 128 if 128 * key_bytes + 2 * query_bytes <= _TILE_MEMORY else 64
    spare, extras = _TILE_MEMORY - keys * key_bytes - 2 * query_bytes, []
    for size, most in (
        (WIDE_ROWS * value_dim, call.out.dtype != torch.float32),
        (2 * keys * value_dim, 1),
        (query_bytes, 2),
    ):
        extras.append(min(spare // size, most))
        spare -= extras[-1] * size
    outbox, more_values, more_queries = extras
    more_queries -= more_queries % 2 * (not outbox)  # the groups may share a slot only if the outbox orders them
    form = _form(call, WIDE_ROWS, keys, (2 + more_queries, 2, 2 + more_values))
    box = math.gcd(keys // (1 + fp8), form.page_size or 0)  # what a load and a page are sure to share
    form = form._replace(box=box if box >= _LEAST_BOX else 1, outbox=bool(outbox))
    return form._replace(segmented=True, leaves=CHAIN_LEAVES) if is_batch_invariant() else form


def narrow_form(call: AttentionCall, rows: int) -> Form:
    """About 128 KB in flight fill the bus. More only make some blocks finish later than others."""
    value_dim = call.v.shape[3]
    key_bytes = (call.q.shape[3] + value_dim) * call.k.element_size()
    keys = 128 if key_bytes <= 512 else 64
    if key_bytes > 1024:  # a latent step holds its memory so long that the bus would idle, so half of a third comes
        form = _form(call, rows, keys, (1 if rows == SHORT_ROWS.value else 2, 2, 5))._replace(pieces=2)
    else:
        steps = 2 if keys * key_bytes > 40 << 10 else 4
        form = _form(call, rows, keys, (1 if call.qv is not None else 2, steps, steps))
    return form._replace(segmented=True, leaves=_LEAVES) if is_batch_invariant() or call.num_splits else form


def narrow_registers(form: Form) -> Registers:
    """They leave room for the merge if they can. A block starts sooner if no warp has to give any up."""
    tiles = form.rows * form.value_dim * (1 + form.segmented) // (32 * mixer_warps(form))  # of each thread
    if form.latent:
        if tiles > 64:
            return Registers(128, 56, 104)
        if form.fp8 and tiles > 32:
            return Registers(128, 64, 144)
        return Registers(104, 56, 120) if form.fp8 or form.segmented or tiles > 32 else Registers(80, 56, 104)
    if form.fp8 and (tiles > 32 or form.rows > 16):
        return Registers(152, 56, 176) if tiles > 64 else Registers(136, 56, 184)
    if tiles > 64:
        return Registers(136, 64, 136)
    light = tiles <= 32 and form.rows * form.keys <= 1024 and not form.fp8
    return Registers(96, 96, 96) if light else Registers(136, 136, 136)


def mixer_warps(form: Form) -> int:
    """Four could not hold a latent tile twice."""
    return 8 if form.latent else 4


def narrow_rows(call: AttentionCall) -> tuple[int, int]:
    """The sizes of a narrow tile: for one query, and for more."""
    return min(padded(_group(call), _LEAST_ROWS), SHORT_ROWS.value), SHORT_ROWS.value


def _is_ragged(call: AttentionCall) -> bool:
    return call.cu_seqlens_q is not None or call.seqused_q is not None


def _short_queries(call: AttentionCall) -> int:
    return max(1, SHORT_ROWS.value // _group(call))


def _guess_queries(call: AttentionCall) -> int:
    """A packed batch whose tokens divide evenly is taken for requests of one size. The result is right if it is not."""
    each, rest = divmod(call.q.shape[:2].numel(), max(count_requests(call.cu_seqlens_q, call.q), 1))
    return FAR if rest else each


def may_spread(call: AttentionCall, taken: Pass, processors: int) -> bool:
    """Whether the wide kernel is likely enough to share a tile between blocks that it pays to launch a merge."""
    if taken.least > 0 and _guess_queries(call) < taken.least:
        return False
    lengths = call.seqused_k, call.cu_seqlens_k, call.cu_seqlens_q
    even = count_requests(call.cu_seqlens_q, call.q) == 1 or all(x is None for x in lengths)
    return not even or 2 * call.q.shape[:3].numel() <= processors * WIDE_ROWS


def choose_kernels(call: AttentionCall) -> tuple[int, int]:
    """(rows, most): the narrow kernel, with so many rows, takes the requests of at most `most` queries."""
    each, short, sizes = _guess_queries(call), _short_queries(call), narrow_rows(call)
    rows = sizes[0] if each * _group(call) <= sizes[0] else sizes[1]
    if call.qv is not None:
        return rows, FAR
    if each <= short and (call.q.shape[1] <= short or not is_batch_invariant()):
        most = FAR
    else:  # the wide kernel keeps up with memory on a 16-bit cache, so a mixed batch needs no second launch
        most = short if _is_ragged(call) and (is_batch_invariant() or _is_fp8(call)) else -1
    fits = not (_is_fp8(call) and call.v.shape[3] < 128) and _narrow_can_count(call, rows, most)
    return rows, most if fits else -1


def choose_passes(call: AttentionCall) -> list[Pass]:
    """The kernel that is likely to have the most work goes first, and the other starts while it runs."""
    rows, most = choose_kernels(call)
    narrow, wide = [Pass(rows, 0, most)] if most >= 0 else [], [Pass(WIDE_ROWS, most + 1, FAR)] if most < FAR else []
    mostly_short = call.q.shape[:2].numel() <= _MOSTLY_SHORT * count_requests(call.cu_seqlens_q, call.q)
    return narrow + wide if mostly_short else wide + narrow
