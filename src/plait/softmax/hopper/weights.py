"""The softmax of a group of the wide kernel, which stays in its registers. Every instruction here counts."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import accumulator, column_index, hold_order, relabel
from plait.softmax.hopper.forms import Scoring
from plait.softmax.hopper.jobs import Job, has_idle_rows
from plait.softmax.hopper.leaves import scaled
from plait.softmax.hopper.online import capped, gain, raise_top

ROWS = gl.constexpr(64)  # of a group


class Rows(NamedTuple):
    """What a group knows of its rows throughout a job."""

    first: gl.tensor
    end: gl.tensor
    scale: gl.tensor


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
def lane_sums() -> gl.DistributedLinearLayout:
    return gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4]
    )


@gluon.jit
def soften(
    scores: gl.tensor, top: gl.tensor, totals: gl.tensor, rows: Rows, job: Job, step: gl.tensor, scoring: Scoring
) -> gl.tuple:
    """(weights, top, totals, what is kept of the earlier steps). Each lane has totals of its own."""
    KEYS: gl.constexpr = scores.shape[1]
    key, to_base_2 = job.key + step * KEYS, gain(rows.scale, scoring)
    scores = capped(scores, rows.scale[:, None], scoring)
    if (key < job.clear_first) | (key + KEYS > job.clear_end):
        scores = _masked(scores, rows, key)
    top, kept = raise_top(top, gl.max(scores, 1) * to_base_2)
    weights = gl.exp2(scores * to_base_2[:, None] - top[:, None])
    sums = relabel(gl.sum(gl.sum(weights.reshape([ROWS, KEYS // 8, 4, 2]), 3), 1), lane_sums())
    return weights, top, totals * relabel(kept, gl.SliceLayout(1, lane_sums()))[:, None] + sums, kept


@gluon.constexpr_function
def _rescaling(count: int) -> tuple[str, str]:
    """(assembly, constraints). The operands are a lane's sums, two of each row in turn, and then their factors."""
    factors = f"${2 * count}", f"${2 * count + 2}"
    products = " ".join(f"mul.f32 ${index}, ${index}, {factors[index >> 1 & 1]};" for index in range(count))
    return (
        f"{{ .reg .pred p; setp.neu.f32 p, {factors[0]}, 1.0; setp.neu.or.f32 p, {factors[1]}, 1.0, p;"
        f" vote.sync.any.pred p, p, -1; @!p bra.uni KEPT; {products} KEPT: }}",
        ",".join(["=f"] * count + [str(index) for index in range(count)] + ["f"] * count),
    )


@gluon.jit
def rescale(mix: gl.tensor, kept: gl.tensor) -> gl.tensor:
    """A warp skips this if all its factors are 1. Gluon itself can branch only for a whole group."""
    COUNT: gl.constexpr = mix.shape[1] // 2
    ASM: gl.constexpr = _rescaling(COUNT)
    factors = relabel(kept, gl.SliceLayout(1, mix.type.layout))[:, None]
    return gl.inline_asm_elementwise(ASM[0], ASM[1], [mix, factors], gl.float32, is_pure=False, pack=COUNT)


@gluon.jit
def packed(weights: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """Two 16-bit weights in every other int32. A loop would carry them apart, and pack them again."""
    NARROW: gl.constexpr = "cvt.rn.bf16x2.f32" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32"
    ASM: gl.constexpr = NARROW + " $0, $3, $2; mov.b32 $1, 0;"
    return gl.inline_asm_elementwise(ASM, "=r,=r,f,f", [weights], gl.int32, is_pure=True, pack=2)


@gluon.jit
def as_outputs(mix: gl.tensor, factor: gl.tensor, job: Job, F: gl.constexpr) -> gl.tensor:
    mix = scaled(mix, factor) if F.segmented else mix * factor
    if has_idle_rows(job):
        hold_order(job.length)  # or every job would step through the selections
        mix = gl.where(factor == 0, 0.0, mix)
    return mix
