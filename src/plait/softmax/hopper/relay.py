"""Lets one block begin a segment and the next one finish it, with the bits that either would get alone.

So all blocks get equal shares, though segments are long. A block does the beginning that it yields before its other
jobs, and the end that it resumes after them, so it seldom waits. It waits only for the block launched before it, which
is why blocks take their stretches last to first, and why `segments` never leaves a block an empty share of a segment.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import accumulator, fresh, relabel, sync_warps
from plait.softmax.hopper.jobs import Job
from plait.softmax.hopper.strips import STRIP_SIZE, Result, lane_rows

# Scratch is not cleared, which would take a launch. A flag is up only if it holds these 64 bits, and whoever sees it
# takes it down, so no launch leaves them behind.
_UP = gl.constexpr(0x7FA3C95E7FB1D627)


class Relay(NamedTuple):
    """An entry for each block."""

    flags: gl.tensor | None  # int64
    batons: gl.tensor | None  # fp32


@gluon.constexpr_function
def baton_size(rows: int, value_dim: int) -> int:
    return (value_dim + STRIP_SIZE.value) * rows


@gluon.constexpr_function
def _thread_order(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([4], [32], [warps], [0])


@gluon.jit
def _by_thread(strip: gl.tensor) -> gl.tensor:
    """A strip in the order of its threads, so that a warp moves whole lines of memory. Later rows come later."""
    ordered = strip.reshape([gl.num_warps(), 2, 8, strip.shape[1] // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    return relabel(ordered.reshape([strip.numel]), _thread_order(gl.num_warps()))


@gluon.jit
def _as_strip(numbers: gl.tensor, F: gl.constexpr) -> gl.tensor:
    ordered = numbers.reshape([F.rows // 8, gl.num_warps(), 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5])
    return relabel(ordered.reshape([16 * gl.num_warps(), F.rows]), accumulator(F.rows, gl.num_warps()))


@gluon.jit
def _locate(relay: Relay, block: gl.tensor, job: Job, F: gl.constexpr) -> gl.tuple:
    """(the baton's logs, its first strip, which of a strip's numbers are needed)"""
    WIDTH: gl.constexpr = 16 * gl.num_warps()
    baton = relay.batons + fresh(block) * baton_size(F.rows, F.value_dim)
    places = gl.arange(0, WIDTH * F.rows, _thread_order(gl.num_warps()))
    rows = gl.cdiv(gl.minimum(job.used * F.group - job.offset, F.rows), 8) * 8
    return baton + lane_rows(F), baton + STRIP_SIZE * F.rows + places, places < rows * WIDTH


@gluon.jit
def yield_result(relay: Relay, result: Result, job: Job, F: gl.constexpr) -> None:
    logs, cells, needed = _locate(relay, gl.program_id(0), job, F)
    gl.store(logs, result.log)
    for strip in gl.static_range(len(result.mixes)):
        gl.store(cells + strip * cells.numel, _by_thread(result.mixes[strip]), needed)
    sync_warps()
    gl.atomic_xchg(relay.flags + gl.program_id(0), _UP, sem="release")


@gluon.jit
def _await_flag(flag: gl.tensor) -> None:
    ASM: gl.constexpr = """{ .reg .pred p; .reg .b64 flag; AGAIN: ld.acquire.gpu.b64 flag, [$1];
        setp.ne.b64 p, flag, $2; vote.sync.any.pred p, p, -1; @p bra.uni AGAIN; mov.b32 $0, 0; }"""
    gl.inline_asm_elementwise(ASM, "=r,l,l,~{memory}", [flag, gl.to_tensor(_UP)], gl.int32, False, 1)
    sync_warps()
    gl.store(flag, 0)


@gluon.jit
def resume_result(relay: Relay, job: Job, F: gl.constexpr) -> Result:
    _await_flag(relay.flags + gl.program_id(0) - 1)
    logs, cells, needed = _locate(relay, gl.program_id(0) - 1, job, F)
    log = gl.load(logs, cache_modifier=".cg")
    mixes: gl.tuple = ()
    for strip in gl.static_range(F.value_dim // (16 * gl.num_warps())):
        mixes += (_as_strip(gl.load(cells + strip * cells.numel, needed, 0.0, cache_modifier=".cg"), F),)
    return Result(log, mixes)
