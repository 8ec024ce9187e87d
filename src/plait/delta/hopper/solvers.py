"""GDN's solvers: single warps that take turns at the chunks.

Solving is a long chain of short steps, most of which warps cannot share. In halves, with X and Y the inverses on the
diagonal and W = -L10 X:

    T = [X, 0; Y W, Y]        P T = [P00 X, 0; P10 X + P11 Y W, P11 Y]
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from plait.core.hopper.fragments import fragments, times
from plait.core.hopper.primitives import column_index, for_columns, for_rows, row_index, to_half, two_parts
from plait.delta.hopper.solve import HALF, Workspace, as_left, as_right, invert_halves, quarter, workspace_in
from plait.delta.hopper.stages import BLOCK, C, Stage, publish, stage_of, step_on

_TILE = gl.constexpr(fragments(1))
_LANES = gl.constexpr(gl.BlockedLayout([2], [32], [1], [0]))


@gluon.jit
def _lower(x: gl.tensor, STEP: gl.constexpr) -> gl.tensor:
    """Zeroes what lies above the diagonal, in steps of that size."""
    return gl.where(column_index(HALF, _TILE) // STEP <= row_index(HALF, _TILE) // STEP, x, gl.zeros_like(x))


@gluon.jit
def _solve(space: Workspace) -> gl.tuple:
    """The three quarters of T, and those of P T."""
    x, y = invert_halves(space)
    corner = quarter(space.products, HALF, 0).load(_TILE)
    p00 = _lower(quarter(space.products, C, 0).load(_TILE), 1)
    p10 = quarter(space.products, C + HALF, 0).load(_TILE)
    p11 = _lower(quarter(space.products, C + HALF, HALF).load(_TILE), 1)

    w = to_half(times(as_right(x).permute([1, 0]), corner.permute([1, 0]), None)).permute([1, 0])
    t00, t11, p11 = as_left(x), as_left(y), times(p11, as_right(y), None)
    p00, p10 = times(p00, as_right(x), None), times(to_half(p11), w, times(p10, as_right(x), None))
    return (t00.to(gl.float32), times(t11, w, None), t11.to(gl.float32)), (p00, p10, p11)


@gluon.jit
def _scales(stage: Stage, FIRST: gl.constexpr, scale: gl.tensor, NORMALIZE: gl.constexpr) -> gl.tuple:
    """For the half of the tokens from FIRST on: the factors of (T's rows, P T's rows, the columns of both)."""
    writing = for_rows(stage.to_end.slice(FIRST, HALF), _TILE) * for_rows(stage.units.slice(FIRST, HALF), _TILE)
    beta = for_columns(stage.beta.slice(FIRST, HALF), _TILE)
    if not NORMALIZE:
        scale *= for_rows(stage.lengths.slice(C + FIRST, HALF), _TILE)
        beta *= for_columns(stage.lengths.slice(FIRST, HALF), _TILE)
    return writing, scale, beta


@gluon.jit
def _store(stage: Stage, solved: gl.tuple, scales: gl.tuple) -> None:
    nothing = gl.zeros([HALF, HALF], stage.solved.dtype, _TILE)
    for matrix in gl.static_range(2):
        for i in gl.static_range(2):
            for j in gl.static_range(2):
                most, rest = nothing, nothing
                if j <= i:
                    most, rest = two_parts(solved[matrix][i + j] * (scales[i][matrix] * scales[j][2]), nothing.dtype)
                if j == i:  # which spares the work on a block of zeros
                    most, rest = _lower(most, BLOCK), _lower(rest, BLOCK)
                quarter(stage.solved, matrix * C + i * HALF, j * HALF).store(most)
                if matrix == 0:
                    quarter(stage.solved_rest, i * HALF, j * HALF).store(rest)


@gluon.jit
def solve_chunks(
    ring: Stage,
    length: gl.tensor,
    scale: gl.tensor,
    FIRST: gl.constexpr,
    SOLVERS: gl.constexpr,
    NORMALIZE: gl.constexpr,
) -> None:
    index, parity = gl.to_tensor(FIRST), 0
    for _ in range(FIRST * C, length, SOLVERS * C):
        stage = stage_of(ring, index)
        mbarrier.wait(stage.decayed, parity)
        factors = stage.factors.load(_LANES) * stage.units.load(_LANES)
        if not NORMALIZE:
            factors *= stage.lengths.load(_LANES)
        scales = _scales(stage, 0, scale, NORMALIZE), _scales(stage, HALF, scale, NORMALIZE)
        _store(stage, _solve(workspace_in(stage)), scales)
        stage.factors.store(factors)
        publish()
        mbarrier.arrive(stage.ready)
        index, parity = step_on(ring, index, parity, SOLVERS)
