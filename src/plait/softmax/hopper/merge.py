"""Merges the partial results of jobs that had only some of their rows' keys.

Every part brings as many programs as any other, and a tile's warps share out its rows and columns. So the work is
even, whether many tiles have two parts or one has a hundred.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from plait.core.hopper.primitives import axis_index, hold_order, kernel
from plait.core.portable.numerics import LN_2
from plait.core.portable.views import at
from plait.softmax.hopper.forms import Results
from plait.softmax.hopper.jobs import RECORD, Job, as_job, locate_rows
from plait.softmax.hopper.leaves import NO_SCORE, add_leaf, normalise, scaled, weigh_leaf
from plait.softmax.hopper.segments import BY_LEAF, SHORT_ROWS

MOST_PARTS = gl.constexpr(128)
_TIERS = gl.constexpr((0, 1, 2, 4, 8, 16, 32, 64, MOST_PARTS.value))  # of the number of parts, each with its own loop
_AT_ONCE = gl.constexpr(1024)  # numbers that a warp reads, at most


@gluon.constexpr_function
def _piece_layout(parts: int, leaves: int, value_dim: int) -> gl.BlockedLayout:
    """Of [pieces, parts, columns]. Four warps take a piece each, or share one so that it is whole lines of memory."""
    sharing = 4 if parts * leaves > 32 else 1
    lanes = min(max(_AT_ONCE.value // (parts * leaves), 32, 128 * sharing // parts), value_dim, 128) // 4
    return gl.BlockedLayout([1, 1, 4], [1, 32 // lanes, lanes], [4 // sharing, sharing, 1], [2, 1, 0])


@gluon.constexpr_function
def _by_column(columns: int) -> gl.BlockedLayout:
    """A thread has all parts of its columns, so segments are summed in one order, however they were loaded."""
    return gl.BlockedLayout([1, 1, min(max(columns // 32, 1), 4)], [1, 1, 32], [4, 1, 1], [2, 1, 0])


@gluon.jit
def _load_parts(
    log_cells: gl.tensor, cells: gl.tensor, left: gl.tensor, LEAVES: gl.constexpr, F: gl.constexpr
) -> gl.tuple:
    """(logs, results) of parts that each take LEAVES slots, or as many as are `left`."""
    logs: gl.tuple = ()
    results: gl.tuple = ()
    for leaf in gl.static_range(LEAVES):
        logs += (gl.load(log_cells + leaf, leaf < left, -float("inf")),)
        results += (gl.load(cells + leaf * F.rows * F.value_dim, leaf < left, 0.0, eviction_policy="evict_first"),)
    log, mix = logs[0], results[0]
    for leaf in gl.static_range(1, LEAVES):
        log, kept, weight = weigh_leaf(log, logs[leaf])
        mix = add_leaf(mix, kept, results[leaf], weight)
    return log, scaled(mix, 1.0) if LEAVES > 1 else mix


@gluon.jit
def _product(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    """Never fused into a sum, as two loops might not fuse alike."""
    return gl.inline_asm_elementwise("mul.rn.f32 $0, $1, $2;", "=f,f,f", [a, b], gl.float32, is_pure=True, pack=1)


@gluon.jit
def _locate_pieces(
    first: gl.tensor, PIECES: gl.constexpr, COLUMNS: gl.constexpr, LAYOUT: gl.constexpr, F: gl.constexpr
) -> gl.tuple:
    """(their numbers, rows, columns)"""
    RUNS: gl.constexpr = F.value_dim // COLUMNS
    pieces = first + axis_index(PIECES, 0, LAYOUT)
    return pieces, pieces // RUNS, pieces % RUNS * COLUMNS + axis_index(COLUMNS, 2, LAYOUT)


@gluon.jit
def _merge_share(
    job: Job,
    results: Results,
    helper: gl.tensor,
    helpers: gl.tensor,
    PARTS: gl.constexpr,
    LEAVES: gl.constexpr,
    F: gl.constexpr,
) -> None:
    """For a tile of at most PARTS parts, each of which takes LEAVES slots."""
    SPREAD: gl.constexpr = _piece_layout(PARTS, LEAVES, F.value_dim)
    COLUMNS: gl.constexpr = min(max(_AT_ONCE // (PARTS * LEAVES), 4 * SPREAD.threads_per_warp[2]), F.value_dim)
    SUMMED: gl.constexpr = _by_column(COLUMNS) if F.leaves > 1 and PARTS > 1 else SPREAD
    LAYOUT: gl.constexpr = SUMMED if LEAVES == 1 else SPREAD
    PIECES: gl.constexpr = LAYOUT.warps_per_cta[0]
    RUNS: gl.constexpr = F.value_dim // COLUMNS
    parts = axis_index(PARTS, 1, LAYOUT) * LEAVES
    count = gl.minimum(job.length * F.group - job.offset, F.rows) * RUNS
    for first in range((helper * job.parts + job.part) * PIECES, count, helpers * job.parts * PIECES):
        pieces, rows, columns = _locate_pieces(first, PIECES, COLUMNS, LAYOUT, F)
        left, index = gl.where(pieces < count, job.parts - parts, 0), (job.slot - job.part, rows)
        log_cells = at(results.part_logs, index) + parts
        part_cells = at(results.parts, index) + columns + parts * (F.rows * F.value_dim)
        pieces, rows, columns = _locate_pieces(first, PIECES, COLUMNS, SUMMED, F)
        token, head = locate_rows(job, rows, F)
        cells = at(results.out, (job.row, job.start + token, head)) + columns
        hold_order(first)
        gdc_wait()
        logs, partials = _load_parts(log_cells, part_cells, left, LEAVES, F)
        logs, partials = gl.convert_layout(logs, SUMMED), gl.convert_layout(partials, SUMMED)
        if PIECES == 1 and F.leaves == 1:  # each warp reads all logs, which spares two exchanges between them
            every = gl.arange(0, PARTS, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
            row_logs = at(results.part_logs, (index[0], first // RUNS))
            all_logs = gl.load(row_logs + every, every < job.parts, -float("inf"))
            top = gl.maximum(gl.max(all_logs, 0), NO_SCORE)
            total = gl.sum(gl.exp2(all_logs - top), 0)
        else:
            top = gl.maximum(gl.max(logs, 1), NO_SCORE)[:, None, :]
            total = gl.sum(gl.exp2(logs - top), 1)[:, None, :]
        log, factor = normalise(top, total)
        mix = gl.where(factor == 0, 0.0, gl.sum(_product(partials, gl.exp2(logs - top)), 1)[:, None, :] * factor)
        gl.store(cells, mix.to(cells.dtype.element_ty), pieces < count)
        if results.lse is not None:
            lse_cells = at(results.lse, (job.row, job.start + token, head))
            gl.store(lse_cells, log * LN_2, (pieces < count) & (pieces % RUNS == 0))


@gluon.jit
def _merge_by_tier(
    job: Job, results: Results, helper: gl.tensor, helpers: gl.tensor, LEAVES: gl.constexpr, F: gl.constexpr
) -> None:
    for tier in gl.static_range(1, len(_TIERS.value)):
        if _TIERS[tier] * LEAVES > 1 and _TIERS[tier] * F.leaves <= MOST_PARTS:
            if (job.parts > _TIERS[tier - 1] * LEAVES) & (job.parts <= _TIERS[tier] * LEAVES):
                _merge_share(job, results, helper, helpers, _TIERS[tier], LEAVES, F)


@kernel
def merge_kernel(part_jobs: gl.tensor, part_count: gl.tensor, results: Results, F: gl.constexpr) -> None:
    """The jobs are listed before this kernel may start, so it reads them while the one before is still at work."""
    gdc_launch_dependents()
    count = gl.load(part_count, cache_modifier=".cg")
    helpers = gl.maximum(gl.num_programs(0) // gl.maximum(count, 1), 1)
    for index in range(gl.program_id(0), count * helpers, gl.num_programs(0)):
        fields: gl.tuple = ()
        for field in gl.static_range(BY_LEAF + 1):
            fields += (gl.load(part_jobs + index % count * RECORD + field, cache_modifier=".cg"),)
        job = as_job(fields)
        if F.leaves > 1 and F.rows > SHORT_ROWS:  # a wide tile is one segment
            for tier in gl.static_range(2, len(_TIERS.value)):
                if _TIERS[tier] <= F.leaves and (job.parts > _TIERS[tier - 1]) & (job.parts <= _TIERS[tier]):
                    _merge_share(job, results, index // count, helpers, 1, _TIERS[tier], F)
        elif F.leaves > 1 and fields[BY_LEAF] != 0:
            _merge_by_tier(job, results, index // count, helpers, F.leaves, F)
        else:
            _merge_by_tier(job, results, index // count, helpers, 1, F)
    if gl.program_id(0) == 0:  # even with nothing to merge, this kernel must not end first
        gdc_wait()
