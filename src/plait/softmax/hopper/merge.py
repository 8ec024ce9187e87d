"""Merges the partial results of jobs that had only some of their rows' keys.

Every part brings as many programs as any other, and a tile's warps share out its rows and columns. So the work is
even, whether many tiles have two parts or one has a hundred.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import axis_index, hold_order, kernel, reciprocal
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.numerics import LN_2
from plait.core.portable.views import at
from plait.softmax.hopper.forms import Results
from plait.softmax.hopper.jobs import FIELDS, RECORD, Job, as_job, locate_rows
from plait.softmax.hopper.online import NO_SCORE

MOST_PARTS = gl.constexpr(128)
_TIERS = gl.constexpr((1, 2, 4, 32, 64, MOST_PARTS.value))  # of the number of parts, each with a loop of its own
_AT_ONCE = gl.constexpr(1024)  # numbers that a warp reads, at most


@gluon.constexpr_function
def _piece_layout(pieces: int, columns: int) -> gl.BlockedLayout:
    """Of [pieces, parts, columns]. Four warps take a piece each, or share one."""
    lanes = min(columns // 4, 32)
    return gl.BlockedLayout([1, 1, 4], [1, 32 // lanes, lanes], [pieces, 4 // pieces, 1], [2, 1, 0])


@gluon.jit
def _merge_share(
    job: Job, results: Results, helper: gl.tensor, helpers: gl.tensor, PARTS: gl.constexpr, F: gl.constexpr
) -> None:
    """For a tile of at most PARTS parts."""
    PIECES: gl.constexpr = 1 if PARTS > 32 else 4  # so that a piece is whole lines of memory
    COLUMNS: gl.constexpr = min(max(_AT_ONCE // PARTS, 32), F.value_dim)
    RUNS: gl.constexpr = F.value_dim // COLUMNS
    LAYOUT: gl.constexpr = _piece_layout(PIECES, COLUMNS)
    parts, count = axis_index(PARTS, 1, LAYOUT), gl.minimum(job.length * F.group - job.offset, F.rows) * RUNS
    for first in range((helper * job.parts + job.part) * PIECES, count, helpers * job.parts * PIECES):
        pieces = first + axis_index(PIECES, 0, LAYOUT)
        rows, columns = pieces // RUNS, pieces % RUNS * COLUMNS + axis_index(COLUMNS, 2, LAYOUT)
        present, index = (parts < job.parts) & (pieces < count), (job.slot - job.part, rows)
        token, head = locate_rows(job, rows, F)
        cells = at(results.out, (job.row, job.start + token, head)) + columns
        log_cells = at(results.part_logs, index) + parts
        part_cells = at(results.parts, index) + columns + parts * (F.rows * F.value_dim)
        hold_order(first)
        follow_previous_kernel()
        logs, partials = gl.load(log_cells, present, -float("inf")), gl.load(part_cells, present, 0.0)
        if PIECES == 1:  # each warp reads all logs, which spares two exchanges between them
            every = gl.arange(0, PARTS, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
            row_logs = at(results.part_logs, (index[0], first // RUNS))
            all_logs = gl.load(row_logs + every, every < job.parts, -float("inf"))
            top = gl.maximum(gl.max(all_logs, 0), NO_SCORE)
            total = gl.sum(gl.exp2(all_logs - top), 0)
        else:
            top = gl.maximum(gl.max(logs, 1), NO_SCORE)[:, None, :]
            total = gl.sum(gl.exp2(logs - top), 1)[:, None, :]
        mix = gl.sum(partials * gl.exp2(logs - top), 1)[:, None, :] * gl.where(total == 0, 0.0, reciprocal(total))
        gl.store(cells, mix.to(cells.dtype.element_ty), pieces < count)
        if results.lse is not None:
            lse = (top + gl.log2(total)) * LN_2
            gl.store(at(results.lse, (job.row, job.start + token, head)), lse, (pieces < count) & (pieces % RUNS == 0))


@kernel
def merge_kernel(part_jobs: gl.tensor, part_count: gl.tensor, results: Results, F: gl.constexpr) -> None:
    """The jobs are listed before this kernel may start, so it reads them while the one before is still at work."""
    count = gl.load(part_count, cache_modifier=".cg")
    helpers = gl.maximum(gl.num_programs(0) // gl.maximum(count, 1), 1)
    for index in range(gl.program_id(0), count * helpers, gl.num_programs(0)):
        fields: gl.tuple = ()
        for field in gl.static_range(FIELDS):
            fields += (gl.load(part_jobs + index % count * RECORD + field, cache_modifier=".cg"),)
        job = as_job(fields)
        for tier in gl.static_range(1, len(_TIERS.value)):
            if (job.parts > _TIERS[tier - 1]) & (job.parts <= _TIERS[tier]):
                _merge_share(job, results, index // count, helpers, _TIERS[tier], F)
    if gl.program_id(0) == 0:  # even with nothing to merge, this kernel must not end first
        follow_previous_kernel()
