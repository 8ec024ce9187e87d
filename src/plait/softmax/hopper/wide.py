"""The wide kernel, for prefill: a job has 128 rows, and is bound by 2 (D + DV) FLOPs for each pair of row and key.

A block stays on its processor and claims jobs from the plan. One warp claims them, three load, and two groups of four
warps take 64 rows each. A group multiplies a step's keys and the values of the step before together, and does the
softmax of the former while the latter are still under way.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from plait.core.hopper.primitives import (
    accumulator,
    allocate_barriers,
    column_index,
    fresh,
    kernel,
    left_operand,
    reinterpret,
    relabel,
    set_barriers,
    swizzled,
    uniform,
    zero_product,
)
from plait.core.portable.launch import follow_previous_kernel
from plait.core.portable.views import View, at
from plait.softmax.hopper.forms import NOTHING, Keys, Results, Scoring
from plait.softmax.hopper.fp8 import as_halves, halve_queries
from plait.softmax.hopper.jobs import RECORD, WHOLE, Job, locate_rows
from plait.softmax.hopper.loads import load_keys, load_queries
from plait.softmax.hopper.online import NO_SCORE, capped, finish_rows, gain, seen_by_rows
from plait.softmax.hopper.plan import JOB_COUNT, NEXT_JOB
from plait.softmax.hopper.rings import (
    Ring,
    Rings,
    acquire,
    await_job,
    by_lane,
    is_spoiled,
    job_ring,
    post_job,
    read_job,
    release,
    strip_of,
    tile_ring,
)

ROWS = gl.constexpr(64)  # of a group
# A row keeps its reference score until one exceeds it by this much, so most steps rescale nothing. A score that
# stands out further becomes the reference, and its weight of 1 is then not rounded.
_SLACK = gl.constexpr(2.0)
_Q_STRIPS = gl.constexpr(0)


class Rows(NamedTuple):
    """What a group knows of its rows throughout a job."""

    first: gl.tensor
    end: gl.tensor
    scale: gl.tensor


@gluon.jit
def _start_scores(
    held: gl.tuple, queries: Ring, q_slot: gl.tensor, keys: Ring, slot: gl.tensor, F: gl.constexpr
) -> gl.tensor:
    """The queries' first strips are `held` in registers."""
    scores, q_slot = zero_product(ROWS, F.keys), fresh(q_slot)
    for strip in gl.static_range(F.dim // 64):
        q = held[strip] if strip < len(held) else strip_of(queries, q_slot, strip)
        scores = warpgroup_mma(q, strip_of(keys, slot, strip).permute((1, 0)), scores, use_acc=strip > 0, is_async=True)
    return scores


@gluon.jit
def _packed(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Two 16-bit weights in every other int32. A loop would carry them apart, and pack them again."""
    NARROW: gl.constexpr = "cvt.rn.bf16x2.f32" if DTYPE == gl.bfloat16 else "cvt.rn.f16x2.f32"
    ASM: gl.constexpr = NARROW + " $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(ASM, "=r,=r,f,f", [weights], gl.int32, is_pure=True, pack=2)


@gluon.jit
def _start_mix(packed: gl.tensor, values: Ring, slot: gl.tensor, mix: gl.tensor, F: gl.constexpr) -> gl.tensor:
    DTYPE: gl.constexpr = values.memory.dtype
    SHAPE: gl.constexpr = [F.stages, F.keys, F.value_dim]
    weights = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r,r", [packed], DTYPE.value, is_pure=True, pack=2)
    tile = reinterpret(values.memory, DTYPE, SHAPE, swizzled(F.value_dim)).index(slot)
    return warpgroup_mma(relabel(weights, left_operand(accumulator(F.value_dim))), tile, mix, is_async=True)


@gluon.jit
def _bits_below(bound: gl.tensor) -> gl.tensor:
    """A bit for each of a lane's columns of a product that is below `bound`. A lane has two of every eight."""
    ASM: gl.constexpr = """{ .reg .b32 a, b; mov.u32 a, %laneid; and.b32 a, a, 3; mad.lo.s32 a, a, -2, $1;
        max.s32 a, a, 0; and.b32 b, a, 7; min.s32 b, b, 2; shr.u32 a, a, 3; mad.lo.s32 a, a, 2, b;
        mov.b32 b, -1; shl.b32 b, b, a; not.b32 $0, b; }"""
    return gl.inline_asm_elementwise(ASM, "=r,r", [bound], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _masked(scores: gl.tensor, rows: Rows, key: gl.tensor) -> gl.tensor:
    columns = column_index(scores.shape[1], accumulator(scores.shape[1]))
    seen = _bits_below(rows.end - key) & ~_bits_below(rows.first - key)
    return gl.where(seen[:, None] & (1 << (columns >> 3 << 1 | columns & 1)) != 0, scores, -float("inf"))


@gluon.constexpr_function
def _lane_sums() -> gl.DistributedLinearLayout:
    return gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])


@gluon.jit
def _soften(
    scores: gl.tensor, top: gl.tensor, totals: gl.tensor, rows: Rows, job: Job, step: gl.tensor, scoring: Scoring
) -> gl.tuple:
    """(weights, top, totals, what is kept of the earlier steps). Each lane has totals of its own."""
    KEYS: gl.constexpr = scores.shape[1]
    key, to_base_2 = job.key + step * KEYS, gain(rows.scale, scoring)
    scores = capped(scores, rows.scale[:, None], scoring)
    if (key < job.clear_first) | (key + KEYS > job.clear_end):
        scores = _masked(scores, rows, key)
    highest = gl.max(scores, 1) * to_base_2
    new_top = gl.where(highest > top + _SLACK, highest, top)
    weights, kept = gl.exp2(scores * to_base_2[:, None] - new_top[:, None]), gl.exp2(top - new_top)
    sums = relabel(gl.sum(gl.sum(weights.reshape([ROWS, KEYS // 8, 4, 2]), 3), 1), _lane_sums())
    return weights, new_top, totals * relabel(kept, gl.SliceLayout(1, _lane_sums()))[:, None] + sums, kept


@gluon.constexpr_function
def _rescaling(count: int) -> tuple[str, str]:
    """(assembly, constraints). The operands are a lane's sums, and then a factor for each. Its rows take two in turn."""
    factors = f"${2 * count}", f"${2 * count + 2}"
    products = " ".join(f"mul.f32 ${index}, ${index}, {factors[index >> 1 & 1]};" for index in range(count))
    return (
        f"{{ .reg .pred p; setp.neu.f32 p, {factors[0]}, 1.0; setp.neu.or.f32 p, {factors[1]}, 1.0, p;"
        f" vote.sync.any.pred p, p, -1; @!p bra.uni KEPT; {products} KEPT: }}",
        ",".join(["=f"] * count + [str(index) for index in range(count)] + ["f"] * count),
    )


@gluon.jit
def _rescale(mix: gl.tensor, kept: gl.tensor) -> gl.tensor:
    """A warp skips this if all its factors are 1. Gluon itself can branch only for a whole group."""
    COUNT: gl.constexpr = mix.shape[1] // 2
    ASM: gl.constexpr = _rescaling(COUNT)
    factors = relabel(kept, gl.SliceLayout(1, mix.type.layout))[:, None]
    return gl.inline_asm_elementwise(ASM[0], ASM[1], [mix, factors], gl.float32, is_pure=False, pack=COUNT)


@gluon.constexpr_function
def _exchanging() -> str:
    """Transposes the registers of each of two rows among four lanes, a bit of the lane's number at a time."""
    lines = [f"mov.b32 r{index}, ${8 + index};" for index in range(8)]
    for bit in (1, 2):
        lines.append(f"and.b32 t, lane, {bit}; setp.ne.b32 p, t, 0;")
        for low in (index for index in range(8) if not index & 2 * bit):
            a, b = f"r{low}", f"r{low + 2 * bit}"
            lines.append(f"selp.b32 t, {a}, {b}, p; shfl.sync.bfly.b32 t, t, {bit}, 31, -1;")
            lines.append(f"selp.b32 {a}, t, {a}, p; selp.b32 {b}, {b}, t, p;")
    lines += [f"mov.b32 ${index}, r{index};" for index in range(8)]
    return f"{{ .reg .b32 r<8>, t, lane; .reg .pred p; mov.u32 lane, %laneid; {' '.join(lines)} }}"


@gluon.jit
def _in_runs(x: gl.tensor) -> gl.tensor:
    """A 16-bit product, in a layout that gives each lane runs of 8 columns. Triton would use shared memory."""
    COLUMNS: gl.constexpr = x.shape[1]
    DTYPE: gl.constexpr = x.dtype
    x = gl.inline_asm_elementwise(_exchanging(), "=r," * 8 + "r," * 7 + "r", [x], DTYPE.value, is_pure=True, pack=16)
    return x.reshape([ROWS, COLUMNS // 32, 4, 4, 2]).permute([0, 1, 3, 2, 4]).reshape([ROWS, COLUMNS])


@gluon.constexpr_function
def _runs(columns: int) -> gl.DistributedLinearLayout:
    registers = [[0, 1], [0, 2], [0, 4], [8, 0], *([0, 1 << bit] for bit in range(5, columns.bit_length() - 1))]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _store_rows(mix: gl.tensor, job: Job, results: Results, GROUP: gl.constexpr, F: gl.constexpr) -> None:
    DTYPE: gl.constexpr = results.out.base.dtype.element_ty
    PRODUCT: gl.constexpr = mix.type.layout
    LAYOUT: gl.constexpr = PRODUCT if DTYPE == gl.float32 else _runs(F.value_dim)
    rows = GROUP * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, PRODUCT))
    token, head = locate_rows(job, rows, F)
    if job.slot == WHOLE:
        starts = relabel(at(results.out, (job.row, job.start + token, head)), gl.SliceLayout(1, LAYOUT))
        real = relabel(token, gl.SliceLayout(1, LAYOUT)) < job.length
        out = mix if DTYPE == gl.float32 else relabel(_in_runs(mix.to(DTYPE)), LAYOUT)
        gl.store(starts[:, None] + column_index(F.value_dim, LAYOUT), out, real[:, None])
    else:
        cells = at(results.parts, (job.slot, rows))[:, None] + column_index(F.value_dim, PRODUCT)
        gl.store(cells, mix, (token < job.length)[:, None])


@gluon.jit
def _attend(rings: Rings, scoring: Scoring, results: Results, GROUP: gl.constexpr, F: gl.constexpr) -> None:
    BY_ROW: gl.constexpr = gl.SliceLayout(1, accumulator(F.keys))
    MIX: gl.constexpr = accumulator(F.value_dim)
    DTYPE: gl.constexpr = rings.v.memory.dtype
    queries = as_halves(rings.q) if F.fp8 else rings.q
    own_rows = GROUP * ROWS + gl.arange(0, ROWS, BY_ROW)
    count, done = 0, 0
    while await_job(rings.jobs, count) > 0:
        job, own_tile = read_job(rings.jobs, count), 2 * count + GROUP
        q_slot, scale = acquire(rings.q, own_tile), gl.full([ROWS], scoring.scale, gl.float32, BY_ROW)
        if F.fp8:
            scale *= gl.convert_layout(halve_queries(rings.q, q_slot, scoring, job, False, F), BY_ROW)
        held = ()
        for strip in gl.static_range(_Q_STRIPS if F.value_dim <= 128 else 0):
            held += (strip_of(queries, q_slot, strip).load(left_operand(accumulator(F.keys))),)

        k_slot = acquire(rings.k, done)
        scores = _start_scores(held, queries, q_slot, rings.k, k_slot, F)
        first, end = seen_by_rows(job, own_rows, scoring, F)
        rows, mix = Rows(first, end, scale), zero_product(ROWS, F.value_dim)
        top, totals = gl.full([ROWS], NO_SCORE, gl.float32, BY_ROW), gl.zeros([ROWS, 4], gl.float32, _lane_sums())
        scores = warpgroup_mma_wait(0, deps=[scores])
        release(rings.k, done)
        release(rings.q, own_tile, job.steps == 1)
        scores, top, totals, kept = _soften(scores, top, totals, rows, job, 0, scoring)
        weights = _packed(scores, DTYPE)

        for step in range(1, job.steps):
            k_slot = acquire(rings.k, done + step)
            scores = _start_scores(held, queries, q_slot, rings.k, k_slot, F)
            mix = _start_mix(weights, rings.v, acquire(rings.v, done + step - 1), mix, F)
            scores = warpgroup_mma_wait(1, deps=[scores])
            release(rings.k, done + step)
            release(rings.q, own_tile, step == job.steps - 1)
            scores, top, totals, kept = _soften(scores, top, totals, rows, job, step, scoring)
            scores, totals = fresh(scores), fresh(totals)
            acquire(rings.v, done + step - 1)  # passes at once, but keeps ptxas from lifting the wait above the softmax
            mix = warpgroup_mma_wait(0, deps=[mix])
            release(rings.v, done + step - 1)
            mix, weights = _rescale(mix, kept), _packed(scores, DTYPE)

        done += job.steps
        mix = _start_mix(weights, rings.v, acquire(rings.v, done - 1), mix, F)
        job, total = read_job(rings.jobs, count), relabel(gl.sum(totals, 1), BY_ROW)
        factor = finish_rows(job, own_rows, top, total, is_spoiled(rings, count), scoring, results, F)
        mix = warpgroup_mma_wait(0, deps=[mix])
        release(rings.v, done - 1)
        release(rings.jobs, count)
        _store_rows(mix * relabel(factor, gl.SliceLayout(1, MIX))[:, None], job, results, GROUP, F)
        count, done = uniform(count + 1), uniform(done)


@gluon.jit
def _claim_jobs(jobs: Ring, hungry: gl.shared_memory_descriptor, plan: gl.tensor) -> None:
    """A job is claimed as late as it can be, so that it goes to the block that is first to be free."""
    fields, number, count = gl.arange(0, RECORD, by_lane()), gl.program_id(0), 0
    listed = gl.load(plan + JOB_COUNT)
    record = gl.load(plan + (number + 1) * RECORD + fields)
    while number < listed:
        post_job(jobs, count, record)
        mbarrier.wait(hungry, count & 1)
        number, count = gl.atomic_add(plan + NEXT_JOB, 1, sem="relaxed"), count + 1
        record = gl.load(plan + (number + 1).to(gl.int64) * RECORD + fields, number < listed)
    post_job(jobs, count, gl.zeros_like(fields))


@kernel
def wide_kernel(
    q: View,
    k: View,
    v: View,
    k_boxes: gl.tensor | None,
    v_boxes: gl.tensor | None,
    table: View | None,
    sinks: View | None,
    k_scale: View | None,
    v_scale: View | None,
    results: Results,
    plan: gl.tensor,
    scale: float,
    softcap: float | None,
    left: int,
    right: int,
    page_count: int,
    F: gl.constexpr,
) -> None:
    CACHE: gl.constexpr = k.base.dtype.element_ty
    DTYPE: gl.constexpr = gl.float16 if F.fp8 else CACHE
    LOADER: gl.constexpr = 40 if F.value_dim > 128 else 72  # registers
    jobs, spoiled = job_ring(5)
    rings = Rings(
        jobs,
        spoiled,
        tile_ring(q.base.dtype.element_ty, F.query_slots, ROWS, F.dim, 1),
        tile_ring(DTYPE, F.stages, F.keys, F.dim, 2),
        tile_ring(DTYPE, F.stages, F.keys, F.value_dim, 2),
    )
    raw_keys = tile_ring(CACHE, 1, F.keys, F.dim, 1) if F.fp8 else rings.k
    raw_values = tile_ring(CACHE, 1, F.keys, F.value_dim, 1) if F.fp8 else rings.v
    hungry = allocate_barriers(1)
    set_barriers(hungry, 1)
    fence_async_shared()
    scoring = Scoring(scale, softcap, left, right, sinks, k_scale, v_scale)
    follow_previous_kernel()

    gl.warp_specialize(
        [
            (_attend, (rings, scoring, results, 0, F)),
            (_attend, (rings, scoring, results, 1, F)),
            (load_keys, (rings, Keys(k, k_boxes, table, page_count), raw_keys, hungry.index(0), False, F)),
            (load_keys, (rings, Keys(v, v_boxes, table, page_count), raw_values, NOTHING, True, F)),
            (load_queries, (rings, q, NOTHING, F)),
            (_claim_jobs, (jobs, hungry.index(0), plan)),
        ],
        [4, 1, 1, 1, 1],
        [(504 - LOADER) // 2, LOADER, LOADER, LOADER, LOADER],
    )
