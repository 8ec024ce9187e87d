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
from plait.softmax.hopper.strips import STRIP_SIZE

# Scratch is not cleared, which would take a launch. A flag is up only if it holds these 64 bits, and whoever sees it
# takes it down, so no launch leaves them behind.
_UP = gl.constexpr("0x7FA3C95E7FB1D627")
_BY_THREAD = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))


class Sums(NamedTuple):
    """An unfinished softmax, transposed."""

    top: gl.tensor
    totals: gl.tensor  # of each row, or a strip that sums to them
    mixes: gl.tuple  # strips of 64 columns


class Relay(NamedTuple):
    """An entry for each block."""

    flags: gl.tensor | None  # int64
    batons: gl.tensor | None  # fp32


@gluon.constexpr_function
def baton_size(rows: int, value_dim: int) -> int:
    return (value_dim + 2 * STRIP_SIZE.value) * rows


@gluon.jit
def _by_thread(strip: gl.tensor) -> gl.tensor:
    """A strip in the order of its threads, eight rows at a time, so that a warp moves whole lines of memory."""
    ROWS: gl.constexpr = strip.shape[1]
    ordered = strip.reshape([4, 2, 8, ROWS // 8, 4, 2]).permute([3, 0, 2, 4, 1, 5])
    return relabel(ordered.reshape([STRIP_SIZE * ROWS]), _BY_THREAD)


@gluon.jit
def _as_strip(numbers: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = numbers.shape[0] // STRIP_SIZE
    ordered = numbers.reshape([ROWS // 8, 4, 8, 4, 2, 2]).permute([1, 4, 2, 0, 3, 5])
    return relabel(ordered.reshape([STRIP_SIZE, ROWS]), accumulator(ROWS))


@gluon.jit
def _locate(relay: Relay, block: gl.tensor, job: Job, F: gl.constexpr) -> gl.tuple:
    """(the baton's tops, its first strip, which of a strip's numbers are needed)"""
    baton = relay.batons + fresh(block) * baton_size(F.rows, F.value_dim)
    tops = baton + gl.arange(0, F.rows, gl.SliceLayout(0, accumulator(F.rows)))
    places = gl.arange(0, STRIP_SIZE * F.rows, _BY_THREAD)
    eights = gl.cdiv(gl.minimum(job.used * F.group - job.offset, F.rows), 8)
    return tops, baton + STRIP_SIZE * F.rows + places, places < eights * (8 * STRIP_SIZE)


@gluon.jit
def yield_sums(relay: Relay, sums: Sums, job: Job, F: gl.constexpr) -> None:
    tops, cells, needed = _locate(relay, gl.program_id(0), job, F)
    gl.store(tops, sums.top)
    if len(sums.totals.shape) == 1:
        gl.store(tops + F.rows, sums.totals)
    else:
        gl.store(cells, _by_thread(sums.totals))
    for strip in gl.static_range(len(sums.mixes)):
        gl.store(cells + (1 + strip) * STRIP_SIZE * F.rows, _by_thread(sums.mixes[strip]), needed)
    sync_warps()
    ASM: gl.constexpr = (
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; @p st.release.gpu.b64 [$1], " + _UP + "; }"
    )
    gl.inline_asm_elementwise(ASM, "=&r,l,~{memory}", [relay.flags + gl.program_id(0)], gl.int32, False, 1)


@gluon.jit
def await_baton(relay: Relay) -> None:
    """The warp that loads the job's queries does this first, which spares the group a trip to memory."""
    ASM: gl.constexpr = (
        "{ .reg .pred p; .reg .b64 flag; AGAIN: ld.acquire.gpu.b64 flag, [$1]; setp.ne.b64 p, flag, " + _UP + ";"
        " vote.sync.any.pred p, p, -1; @p bra.uni AGAIN; st.relaxed.gpu.b64 [$1], 0; mov.b32 $0, 0; }"
    )
    gl.inline_asm_elementwise(ASM, "=r,l,~{memory}", [relay.flags + gl.program_id(0) - 1], gl.int32, False, 1)


@gluon.jit
def resume_sums(relay: Relay, BY_KEY: gl.constexpr, job: Job, F: gl.constexpr) -> Sums:
    tops, cells, needed = _locate(relay, gl.program_id(0) - 1, job, F)
    top = gl.load(tops, cache_modifier=".cg")
    totals = _as_strip(gl.load(cells, cache_modifier=".cg")) if BY_KEY else gl.load(tops + F.rows, cache_modifier=".cg")
    mixes: gl.tuple = ()
    for strip in gl.static_range(F.value_dim // STRIP_SIZE):
        mixes += (_as_strip(gl.load(cells + (1 + strip) * STRIP_SIZE * F.rows, needed, 0.0, cache_modifier=".cg")),)
    return Sums(top, totals, mixes)
