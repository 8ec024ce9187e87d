"""Attention on Hopper: launches the wide and narrow kernels with their plan and merge."""

from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from plait.core.portable.launch import Launch, ceil_div, compile_companions, describe, run
from plait.core.portable.ragged import count_requests
from plait.core.portable.views import loose_view, view
from plait.softmax.calls import AttentionCall
from plait.softmax.hopper.chains import LEAST_LINK
from plait.softmax.hopper.choices import (
    WIDE_ROWS,
    Pass,
    all_tiles,
    choose_passes,
    may_spread,
    mixer_warps,
    narrow_form,
    narrow_registers,
    narrow_rows,
    why_not,
    wide_form,
)
from plait.softmax.hopper.forms import Form
from plait.softmax.hopper.merge import MOST_PARTS, merge_kernel
from plait.softmax.hopper.narrow import narrow_kernel
from plait.softmax.hopper.plan import LEAST_PART, PART_COUNT, WRITTEN_TOGETHER, plan_kernel
from plait.softmax.hopper.scratch import Scratch, allocate, segment_slots
from plait.softmax.hopper.wide import wide_kernel
from plait.softmax.options import FAR
from plait.softmax.portable.spans import Lengths

__all__ = ["launch", "why_not"]

_Start = Callable[[], object]
_UNSPLIT_KEYS = 256  # so few are read in less time than a merge takes
_FEWEST_LEAVES, _MOST_SEGMENTS = 16, 64  # bounds on the limit for a request, which sets the size of the scratch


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


def _merge(call: AttentionCall, form: Form, scratch: Scratch) -> Launch:
    least = 3 if form.segmented else 2  # blocks for each processor. Larger parts get more
    for_each = min(max(form.rows * form.value_dim // 2048, least), 8)
    arguments = scratch.part_jobs, scratch.records[0, PART_COUNT.value :], scratch.results
    options = {"F": form, "num_warps": 4, "maxnreg": 96}
    return Launch(merge_kernel, for_each * describe(call.q.device).processors, arguments, options)


def _wide_launches(call: AttentionCall, taken: Pass, leads: int) -> list[_Start]:
    form, device, requests = wide_form(call), call.q.device, count_requests(call.cu_seqlens_q, call.q)
    processors, tiles = describe(device).processors, all_tiles(call, form.rows)
    most_parts = min(call.num_splits or processors, MOST_PARTS.value, call.capacity // (LEAST_PART.value * form.keys))
    most_leaves = min(most_parts, form.leaves, (call.capacity // form.keys + 2) // LEAST_LINK.value)
    if (most_leaves if form.segmented else most_parts) > 1 and may_spread(call, taken, processors):
        slots = min(tiles, processors // 2) * most_leaves if form.segmented else processors
    else:
        most_parts, slots = 1, 0
    chains = processors if most_leaves > 1 else 0
    blocks = min(tiles + slots + chains, processors)
    scratch = allocate(call, form, chains + slots, 1 + tiles + slots, blocks)
    grid = requests + 2, min(ceil_div(tiles + slots, max(requests, 1) * WRITTEN_TOGETHER.value), processors)
    plan = partial(
        run, plan_kernel, grid, device, scratch.records, scratch.part_jobs, **_batch(call),
        least=taken.least, leads=leads, blocks=blocks, most_parts=most_parts, most_leaves=most_leaves, F=form,
        num_warps=4, num_stages=1,
    )  # fmt: skip
    boxes = {
        "q_boxes": _row_boxes(call.q, form),
        "k_boxes": _key_boxes(call.k, form),
        "v_boxes": _key_boxes(call.v, form),
        "out_boxes": _row_boxes(call.out, form) if form.outbox else None,
    }
    merge = _merge(call, form, scratch)

    def attend() -> None:
        compiled = run(
            wide_kernel, (blocks,), device, **_inputs(call, form), **_window(call), **boxes, results=scratch.results,
            plan=scratch.records, LANDING=form._replace(keys=form.keys // (1 + form.fp8)), num_warps=4,
        )  # fmt: skip
        compile_companions(compiled, lambda: [merge], device)

    return [plan, attend, partial(merge.run, device)] if slots else [plan, attend]


def _narrow_launches(call: AttentionCall, taken: Pass, leads: int) -> list[_Start]:
    form, device = narrow_form(call, taken.rows), call.q.device
    blocks = min(describe(device).processors, MOST_PARTS.value)  # enough to fill the bus
    if form.segmented:  # one request alone gives each block two leaves
        most_parts = min(call.num_splits or max(2 * blocks // call.k.shape[2], _FEWEST_LEAVES), MOST_PARTS.value)
        most_parts = min(most_parts, _MOST_SEGMENTS * form.leaves)
        slots = segment_slots(call, form, most_parts, blocks)
    else:
        most_parts, slots = (blocks, 2 * blocks) if call.capacity > _UNSPLIT_KEYS else (1, 0)
    scratch = allocate(call, form, slots, 1, blocks)
    shared = _batch(call) | {"least": taken.least, "most": taken.most, "most_parts": most_parts, "leads": leads}
    shared |= {"results": scratch.results, "part_jobs": scratch.part_jobs, "relay": scratch.relay}
    shared |= {
        "part_count": scratch.records[0, PART_COUNT.value :],
        "qv": view(call.qv),
        "num_warps": mixer_warps(form),
    }

    def launches(form: Form) -> tuple[Launch, Launch]:
        registers = narrow_registers(form)
        options = {"maxnreg": registers.start, "LOADER": registers.loader, "SCORER": registers.scorer}
        return Launch(narrow_kernel, blocks, (), _inputs(call, form) | shared | options), _merge(call, form, scratch)

    def attend() -> None:
        forms = (narrow_form(call, size) for size in narrow_rows(call))
        compile_companions(narrow.run(device), lambda: chain.from_iterable(map(launches, forms)), device)

    narrow, merge = launches(form)
    return [attend, partial(merge.run, device)] if slots else [attend]


def launch(call: AttentionCall) -> None:
    """Passes take different requests, and all scratch is allocated first. So only the first waits for earlier work."""
    starts: list[_Start] = []
    merges = False  # whether the last of them is a narrow kernel's merge
    for taken in choose_passes(call):
        wide = taken.rows == WIDE_ROWS
        own = (_wide_launches if wide else _narrow_launches)(call, taken, int(not starts))
        if wide and merges:  # the plan runs beside the narrow kernel, where the merge would leave it no room
            starts.insert(-1, own.pop(0))
        starts, merges = starts + own, len(own) > 1
    for start in starts:
        start()
