"""Attention on Hopper: says which calls fit, chooses between the wide and narrow kernels, and launches them."""

import math
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from plait.core.backend import is_batch_invariant
from plait.core.portable.descriptors import describable
from plait.core.portable.launch import ceil_div, describe, padded, run
from plait.core.portable.ragged import count_requests, count_tiles
from plait.core.portable.views import loose_view, view
from plait.softmax.calls import AttentionCall
from plait.softmax.hopper.forms import Form, Results
from plait.softmax.hopper.jobs import RECORD
from plait.softmax.hopper.merge import MOST_PARTS, merge_kernel
from plait.softmax.hopper.narrow import narrow_kernel
from plait.softmax.hopper.plan import LEAST_PART, PART_COUNT, WRITTEN_TOGETHER, plan_kernel
from plait.softmax.hopper.shares import CUT_ROWS, SEGMENT_KEYS
from plait.softmax.hopper.wide import wide_kernel
from plait.softmax.options import FAR
from plait.softmax.portable.spans import Lengths

HEAD_SIZES = ((64, 64), (128, 128), (192, 128), (256, 256))
LATENT_SIZES = (64, 512)
_WIDE_ROWS, _NARROW_ROWS, _LEAST_ROWS = 128, 32, 8
_TILE_MEMORY = 224 << 10  # of 227 KB; the rest is for barriers, jobs and reductions
_LEAST_BOX = 16  # rows
_UNSPLIT_KEYS = 256  # so few are read in less time than a merge takes
_MOST_SEGMENTS = 64


def _capacity(call: AttentionCall) -> int:
    return min(call.k.shape[1] * (1 if call.page_table is None else call.page_table.shape[1]), FAR)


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
    if call.qv is not None and not _narrow_can_count(call):
        return "with qv the kernel counts a batch's steps in 32 bits"
    return None


def _narrow_can_count(call: AttentionCall) -> bool:
    tiles = count_tiles(call.cu_seqlens_q, call.q, _LEAST_ROWS, _group(call)) * call.k.shape[2]
    return tiles * (_capacity(call) // 64 + 3) < FAR


def _form(call: AttentionCall, rows: int, keys: int, slots: tuple[int, int, int]) -> Form:
    group, dim, value_dim, page_size = call.compiled_sizes
    paging = None if call.page_table is None else page_size
    return Form(group, dim, value_dim, call.qv is not None, _is_fp8(call), call.chunk, paging, rows, keys, 1, *slots)


def _wide_form(call: AttentionCall) -> Form:
    """128 keys a step, if they fit. Spare memory goes to an outbox, then to values, and then to queries."""
    dim, value_dim, fp8 = call.q.shape[3], call.v.shape[3], _is_fp8(call)
    query_bytes, key_bytes = _WIDE_ROWS * dim, (dim + value_dim) * (4 + fp8)  # a group's, and a key's in two slots
    keys = 128 if 128 * key_bytes + 2 * query_bytes <= _TILE_MEMORY else 64
    spare, extras = _TILE_MEMORY - keys * key_bytes - 2 * query_bytes, []
    for size, most in (
        (_WIDE_ROWS * value_dim, call.out.dtype != torch.float32),
        (2 * keys * value_dim, 1),
        (query_bytes, 2),
    ):
        extras.append(min(spare // size, most))
        spare -= extras[-1] * size
    outbox, more_values, more_queries = extras
    form = _form(call, _WIDE_ROWS, keys, (2 + more_queries, 2, 2 + more_values))
    box = math.gcd(keys // (1 + fp8), form.page_size or 0)  # what a load and a page are sure to share
    return form._replace(box=box if box >= _LEAST_BOX else 1, outbox=bool(outbox))


def _narrow_form(call: AttentionCall, rows: int) -> Form:
    """About 128 KB in flight fill the bus. More only make some blocks finish later than others."""
    key_bytes = (call.q.shape[3] + call.v.shape[3]) * call.k.element_size()
    keys = 128 if key_bytes <= 512 else 64
    if key_bytes > 1024:  # a latent step holds its memory so long that the bus would idle, so half of a third comes
        return _form(call, rows, keys, (1 if rows == _NARROW_ROWS else 2, 2, 5))._replace(pieces=2)
    steps = 2 if keys * key_bytes > 40 << 10 else 4
    light = rows * max(call.v.shape[3], 2 * keys) <= 2048 and not _is_fp8(call)
    return _form(call, rows, keys, (1 if call.qv is not None else 2, steps, steps))._replace(light=light)


def _key_boxes(x: Tensor, form: Form) -> TensorDescriptor | None:
    if form.box == 1:
        return None
    size = x.element_size()
    width = 128 if size == 1 and x.shape[3] % 128 == 0 else 64
    return TensorDescriptor.from_tensor(x, [1, form.box, 1, width], gl.NVMMASharedLayout(width * size, 8 * size, 4))


def _row_boxes(x: Tensor, form: Form) -> TensorDescriptor | None:
    if 64 % form.group:
        return None
    return TensorDescriptor.from_tensor(x, [1, 64 // form.group, form.group, 64], gl.NVMMASharedLayout(128, 16, 4))


def _inputs(call: AttentionCall, form: Form) -> dict[str, Any]:
    """The arguments that both kernels take."""
    return {
        "q": view(call.q),
        "k": view(call.k),
        "v": view(call.v),
        "table": loose_view(call.page_table),
        "sinks": view(call.sinks),
        "k_scale": loose_view(call.k_scale),
        "v_scale": loose_view(call.v_scale),
        "scale": call.scale,
        "softcap": call.softcap or None,
        "page_count": call.k.shape[0],
        "F": form,
    }


def _window(call: AttentionCall) -> dict[str, int]:
    return {"left": FAR if call.left is None else call.left, "right": FAR if call.right is None else call.right}


def _batch(call: AttentionCall) -> dict[str, Any]:
    lengths = call.cu_seqlens_q, call.cu_seqlens_k, call.seqused_q, call.seqused_k, call.first_key
    return {
        "lengths": Lengths(*map(view, lengths)),
        "requests": count_requests(call.cu_seqlens_q, call.q),
        "tokens": call.q.shape[1],
        "kv_heads": call.k.shape[2],
        "capacity": _capacity(call),
        **_window(call),
    }


def _scratch(call: AttentionCall, form: Form, slots: int, records: int) -> tuple[Results, Tensor, Tensor]:
    """(results, a job for each slot, `records` more), with the latter two in one allocation."""
    slots = max(slots, 1)
    parts = call.q.new_empty(slots, form.rows, form.value_dim, dtype=torch.float32)
    logs = parts.new_empty(form.rows, 16 * ceil_div(slots, 16)).transpose(0, 1)  # so that no size recompiles
    results = Results(view(call.out), loose_view(call.lse), view(parts), view(logs))
    jobs = call.q.new_empty(records + slots, RECORD.value, dtype=torch.int32)
    return results, jobs[records:], jobs


def _merge(call: AttentionCall, form: Form, results: Results, part_jobs: Tensor, part_count: Tensor) -> None:
    device = call.q.device
    programs = min(max(form.rows * form.value_dim // 2048, 2), 8) * describe(device).processors  # more for larger parts
    run(merge_kernel, (programs,), device, part_jobs, part_count, results, F=form, num_warps=4, maxnreg=96)


def _launch_wide(call: AttentionCall, least: int) -> None:
    """The requests that use at least `least` queries."""
    form, device, requests = _wide_form(call), call.q.device, count_requests(call.cu_seqlens_q, call.q)
    processors, tiles = describe(device).processors, count_tiles(call.cu_seqlens_q, call.q, form.rows, form.group)
    tiles *= call.k.shape[2]
    most_parts = min(call.num_splits or processors, MOST_PARTS.value, _capacity(call) // (LEAST_PART.value * form.keys))
    even = requests == 1 or (call.seqused_k is None and call.cu_seqlens_k is None and call.cu_seqlens_q is None)
    if is_batch_invariant() or (even and 2 * call.q.shape[:3].numel() > processors * form.rows):
        most_parts = 1
    slots = processors if most_parts > 1 else 0
    blocks = min(tiles + slots, processors)
    results, part_jobs, plan = _scratch(call, form, slots, 1 + tiles + slots)
    grid = requests + 2, min(ceil_div(tiles + slots, max(requests, 1) * WRITTEN_TOGETHER.value), processors)
    run(
        plan_kernel, grid, device, plan, part_jobs,
        **_batch(call), least=least, blocks=blocks, most_parts=most_parts, F=form, num_warps=4, num_stages=1,
    )  # fmt: skip
    boxes = {
        "q_boxes": _row_boxes(call.q, form),
        "k_boxes": _key_boxes(call.k, form),
        "v_boxes": _key_boxes(call.v, form),
        "out_boxes": _row_boxes(call.out, form) if form.outbox else None,
    }
    run(
        wide_kernel, (blocks,), device, **_inputs(call, form), **_window(call), **boxes, results=results, plan=plan,
        num_warps=4,
    )  # fmt: skip
    if slots:
        _merge(call, form, results, part_jobs, plan[0, PART_COUNT.value :])


def _launch_narrow(call: AttentionCall, rows: int, most: int) -> None:
    """The requests that use at most `most` queries."""
    form, device, capacity = _narrow_form(call, rows), call.q.device, _capacity(call)
    processors, kv_heads, segments = describe(device).processors, call.k.shape[2], 0
    blocks = min(processors, MOST_PARTS.value)  # enough to fill the bus
    slots = 2 * blocks
    if is_batch_invariant() or call.num_splits or capacity <= _UNSPLIT_KEYS:
        form = form._replace(segmented=True)
        segments = min(call.num_splits or ceil_div(processors, kv_heads), _MOST_SEGMENTS)
        parts = min(segments, ceil_div(capacity + (call.first_key is not None) * form.keys, SEGMENT_KEYS.value))
        tiles = count_requests(call.cu_seqlens_q, call.q) * ceil_div(max(CUT_ROWS.value, form.group), rows)
        tiles = min(tiles, count_tiles(call.cu_seqlens_q, call.q, rows, form.group))
        slots = tiles * kv_heads * parts if parts > 1 else 0
    results, part_jobs, part_count = _scratch(call, form, slots, 1)
    run(
        narrow_kernel, (blocks,), device, **_inputs(call, form), **_batch(call), qv=view(call.qv), results=results,
        part_jobs=part_jobs, part_count=part_count, least=0, most=most, segments=segments,
        num_warps=4, maxnreg=96 if form.light else 160,  # which leaves room for the merge
    )  # fmt: skip
    if slots:
        _merge(call, form, results, part_jobs, part_count)


def choose_kernels(call: AttentionCall) -> tuple[int, int]:
    """(rows, most): the narrow kernel, with so many rows, takes the requests of at most `most` queries."""
    batch, tokens = call.q.shape[:2]
    group, requests = _group(call), count_requests(call.cu_seqlens_q, call.q)
    each, short = ceil_div(batch * tokens, max(requests, 1)), max(1, _NARROW_ROWS // group)
    # A packed batch whose tokens divide evenly is taken for a decode or verify. The result is right if it is not.
    alike = call.cu_seqlens_q is None or each * requests == tokens
    rows = min(padded(each * group, _LEAST_ROWS), _NARROW_ROWS) if alike else _NARROW_ROWS
    if call.qv is not None:
        return rows, FAR
    if (_is_fp8(call) and call.v.shape[3] < 128) or not _narrow_can_count(call):
        return rows, -1
    if alike and each <= short and (call.cu_seqlens_q is None or tokens <= short or not is_batch_invariant()):
        return rows, FAR
    # The wide kernel keeps up with memory on a 16-bit cache, so a mixed batch needs no second launch.
    ragged = call.cu_seqlens_q is not None or call.seqused_q is not None
    return rows, short if ragged and (is_batch_invariant() or _is_fp8(call)) else -1


def launch(call: AttentionCall) -> None:
    rows, most = choose_kernels(call)
    if most >= 0:
        _launch_narrow(call, rows, most)
    if most < FAR:
        _launch_wide(call, most + 1)
