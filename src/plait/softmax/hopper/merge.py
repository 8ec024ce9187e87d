"""Merges the partial results of jobs that had only some of their rows' keys.

Every part brings as many programs as any other, and a tile's programs share out its rows and columns. So the work is
even, whether many tiles have two parts or one has a hundred.
"""

import triton
import triton.language as tl

from plait.core.portable.launch import follow_previous_kernel, kernel
from plait.core.portable.views import View, at, store
from plait.softmax.hopper.forms import Results
from plait.softmax.hopper.jobs import FIELDS, RECORD, Job, as_job, locate_rows
from plait.softmax.portable.merge import merge_parts

_FEW, _MANY = tl.constexpr(8), tl.constexpr(128)


@triton.jit
def _from_slot(x: View, slot: tl.tensor) -> View:
    return View(at(x, (slot,)), x.strides, x.disguised)


@triton.jit
def _merge_share(
    job: Job,
    results: Results,
    helper: tl.tensor,
    helpers: tl.tensor,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    F: tl.constexpr,
) -> None:
    RUNS: tl.constexpr = F.value_dim // COLUMNS
    outs, lses = _from_slot(results.parts, job.slot - job.part), _from_slot(results.part_lses, job.slot - job.part)
    rows = tl.minimum(job.length * F.group - job.offset, F.rows)
    for piece in range(helper * job.parts + job.part, rows * RUNS, helpers * job.parts):
        row, columns = piece // RUNS, piece % RUNS * COLUMNS + tl.arange(0, COLUMNS)
        mix, lse = merge_parts(outs, lses, (row,), job.parts, columns, F.value_dim, PARTS)
        token, head = locate_rows(job, row, F)
        store(results.out, (job.row, job.start + token, head, columns), mix, None)
        if results.lse is not None:
            store(results.lse, (job.row, job.start + token, head), lse, piece % RUNS == 0)


@kernel
def merge_kernel(part_jobs: tl.tensor, part_count: tl.tensor, results: Results, F: tl.constexpr) -> None:
    follow_previous_kernel()

    count = tl.load(part_count)
    helpers = tl.maximum(tl.num_programs(0) // tl.maximum(count, 1), 1)
    for index in range(tl.program_id(0), count * helpers, tl.num_programs(0)):
        fields = ()
        for field in tl.static_range(FIELDS):
            fields += (tl.load(part_jobs + index % count * RECORD + field),)
        job = as_job(fields)
        if job.parts > _FEW:
            _merge_share(job, results, index // count, helpers, _MANY, 32, F)
        elif job.parts > 1:
            _merge_share(job, results, index // count, helpers, _FEW, F.value_dim, F)
