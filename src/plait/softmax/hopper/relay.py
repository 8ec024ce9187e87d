"""Lets one block begin a segment and the next one finish it, with the bits that either would get alone.

So all blocks get equal shares, though segments are long. A block does the beginning that it yields before its other
jobs, and the end that it resumes after them, so it seldom waits. It waits only for the block launched before it, which
is why blocks take their stretches last to first, and why `segments` never leaves a block an empty share of a segment.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import fresh, relabel, sync_warps
from plait.softmax.hopper.jobs import Job
from plait.softmax.hopper.strips import STRIP_SIZE, Result

# Scratch is not cleared, which would take a launch. A flag is up only if it holds these 64 bits, and whoever sees it
# takes it down, so no launch leaves them behind.
_UP = gl.constexpr(0x7FA3C95E7FB1D627)
_BY_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


class Relay(NamedTuple):
    """An entry for each block."""

    flags: gl.tensor | None  # int64
    batons: gl.tensor | None  # fp32


@gluon.constexpr_function
def baton_size(rows: int, value_dim: int) -> int:
    return (value_dim + STRIP_SIZE.value) * rows


@gluon.jit
def _by_thread(strip: gl.tensor, F: gl.constexpr) -> gl.tensor:
    """A strip in the order of its threads, so that a warp moves whole lines of memory. Later rows come later."""
    if F.folder:
        ordered = strip.reshape([2, 8, 4, F.rows // 16, 16]).permute([3, 0, 4, 1, 2])
    else:
        ordered = strip.reshape([4, 2, 8, F.rows // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    return relabel(ordered.reshape([STRIP_SIZE * F.rows]), _BY_THREAD)


@gluon.jit
def _as_strip(numbers: gl.tensor, LAYOUT: gl.constexpr, F: gl.constexpr) -> gl.tensor:
    if F.folder:
        ordered = numbers.reshape([F.rows // 16, 2, 16, 8, 4]).permute([1, 3, 4, 0, 2])
    else:
        ordered = numbers.reshape([F.rows // 8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5])
    return relabel(ordered.reshape([STRIP_SIZE, F.rows]), LAYOUT)


@gluon.jit
def _locate(relay: Relay, block: gl.tensor, job: Job, LAYOUT: gl.constexpr, F: gl.constexpr) -> gl.tuple:
    """(the baton's logs, its first strip, which of a strip's numbers are needed)"""
    TOGETHER: gl.constexpr = 16 if F.folder else 8  # rows
    baton = relay.batons + fresh(block) * baton_size(F.rows, F.value_dim)
    logs = baton + gl.arange(0, F.rows, gl.SliceLayout(0, LAYOUT))
    places = gl.arange(0, STRIP_SIZE * F.rows, _BY_THREAD)
    rows = gl.cdiv(gl.minimum(job.used * F.group - job.offset, F.rows), TOGETHER) * TOGETHER
    return logs, baton + STRIP_SIZE * F.rows + places, places < rows * STRIP_SIZE


@gluon.jit
def yield_result(relay: Relay, result: Result, job: Job, F: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = result.mixes[0].type.layout
    logs, cells, needed = _locate(relay, gl.program_id(0), job, LAYOUT, F)
    gl.store(logs, result.log)
    for strip in gl.static_range(len(result.mixes)):
        gl.store(cells + strip * STRIP_SIZE * F.rows, _by_thread(result.mixes[strip], F), needed)
    sync_warps()
    gl.atomic_xchg(relay.flags + gl.program_id(0), _UP, sem="release")


@gluon.jit
def await_baton(relay: Relay) -> None:
    """A folder does this. Without one the warp that loads queries does, to spare the group a trip to memory."""
    ASM: gl.constexpr = """{ .reg .pred p; .reg .b64 flag; AGAIN: ld.acquire.gpu.b64 flag, [$1];
        setp.ne.b64 p, flag, $2; vote.sync.any.pred p, p, -1; @p bra.uni AGAIN; mov.b32 $0, 0; }"""
    flag = relay.flags + gl.program_id(0) - 1
    gl.inline_asm_elementwise(ASM, "=r,l,l,~{memory}", [flag, gl.to_tensor(_UP)], gl.int32, False, 1)
    sync_warps()
    gl.store(flag, 0)


@gluon.jit
def resume_result(relay: Relay, job: Job, LAYOUT: gl.constexpr, F: gl.constexpr) -> Result:
    logs, cells, needed = _locate(relay, gl.program_id(0) - 1, job, LAYOUT, F)
    log = gl.load(logs, cache_modifier=".cg")
    mixes: gl.tuple = ()
    for strip in gl.static_range(F.value_dim // STRIP_SIZE):
        numbers = gl.load(cells + strip * STRIP_SIZE * F.rows, needed, 0.0, cache_modifier=".cg")
        mixes += (_as_strip(numbers, LAYOUT, F),)
    return Result(log, mixes)
