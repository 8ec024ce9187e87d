"""Attention on Hopper: allocates scratch, and launches the wide and narrow kernels with their plan and merge."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from plait.core.backend import is_batch_invariant
from plait.core.portable.launch import Launch, ceil_div, compile_companions, describe, run
from plait.core.portable.ragged import count_requests
from plait.core.portable.views import loose_view, view
from plait.softmax.calls import AttentionCall
from plait.softmax.hopper.choices import (
    all_tiles,
    choose_kernels,
    narrow_form,
    narrow_rows,
    short_tiles,
    why_not,
    wide_form,
)
from plait.softmax.hopper.forms import Form, Results
from plait.softmax.hopper.jobs import RECORD
from plait.softmax.hopper.merge import MOST_PARTS, merge_kernel
from plait.softmax.hopper.narrow import narrow_kernel
from plait.softmax.hopper.plan import LEAST_PART, PART_COUNT, WRITTEN_TOGETHER, plan_kernel
from plait.softmax.hopper.wide import wide_kernel
from plait.softmax.options import FAR
from plait.softmax.portable.spans import Lengths

__all__ = ["launch", "why_not"]

_UNSPLIT_KEYS = 256  # so few are read in less time than a merge takes
_MOST_SEGMENTS = 64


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
        "capacity": call.capacity,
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


def _merge(call: AttentionCall, form: Form, results: Results, part_jobs: Tensor, part_count: Tensor) -> Launch:
    for_each = min(max(form.rows * form.value_dim // 2048, 2), 8)  # processor: more for larger parts
    options = {"F": form, "num_warps": 4, "maxnreg": 96}
    return Launch(
        merge_kernel, for_each * describe(call.q.device).processors, (part_jobs, part_count, results), options
    )


def _launch_wide(call: AttentionCall, least: int) -> None:
    """The requests that use at least `least` queries."""
    form, device, requests = wide_form(call), call.q.device, count_requests(call.cu_seqlens_q, call.q)
    processors, tiles = describe(device).processors, all_tiles(call, form.rows)
    most_parts = min(call.num_splits or processors, MOST_PARTS.value, call.capacity // (LEAST_PART.value * form.keys))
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
    compiled = run(
        wide_kernel, (blocks,), device, **_inputs(call, form), **_window(call), **boxes, results=results, plan=plan,
        LANDING=form._replace(keys=form.keys // (1 + form.fp8)), num_warps=4,
    )  # fmt: skip
    merge = _merge(call, form, results, part_jobs, plan[0, PART_COUNT.value :])
    if slots:
        merge.run(device)
    compile_companions(compiled, lambda: [] if is_batch_invariant() else [merge], device)


def _segment_slots(call: AttentionCall, form: Form, segments: int) -> int:
    """The most partial results that a batch can have."""
    steps, size = ceil_div(call.capacity, form.keys) + (call.first_key is not None), form.segment_keys // form.keys
    parts = min(segments, (steps + size // 2) // size)
    return short_tiles(call, form.rows) * parts if parts > 1 else 0


def _launch_narrow(call: AttentionCall, rows: int, most: int) -> None:
    """The requests that use at most `most` queries."""
    form, device = narrow_form(call, rows), call.q.device
    processors = describe(device).processors
    blocks = min(processors, MOST_PARTS.value)  # enough to fill the bus
    if form.segment_keys:
        most_parts = min(call.num_splits or ceil_div(processors, call.k.shape[2]), _MOST_SEGMENTS)
        slots = _segment_slots(call, form, most_parts)
    else:
        most_parts, slots = (blocks, 2 * blocks) if call.capacity > _UNSPLIT_KEYS else (1, 0)
    results, part_jobs, part_count = _scratch(call, form, slots, 1)

    def launches(form: Form) -> tuple[Launch, Launch]:
        arguments = _inputs(call, form) | _batch(call) | {"qv": view(call.qv), "least": 0, "most": most}
        arguments |= {"results": results, "part_jobs": part_jobs, "part_count": part_count, "most_parts": most_parts}
        arguments |= {"num_warps": 4, "maxnreg": 96 if form.light else 160}  # which leaves room for the merge
        return Launch(narrow_kernel, blocks, (), arguments), _merge(call, form, results, part_jobs, part_count)

    attend, merge = launches(form)
    compiled = attend.run(device)
    if slots:
        merge.run(device)
    forms = (narrow_form(call, size) for size in narrow_rows(call))
    compile_companions(compiled, lambda: chain.from_iterable(map(launches, forms)), device)


def launch(call: AttentionCall) -> None:
    rows, most = choose_kernels(call)
    if most >= 0:
        _launch_narrow(call, rows, most)
    if most < FAR:
        _launch_wide(call, most + 1)
