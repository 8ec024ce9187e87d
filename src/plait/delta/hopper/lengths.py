"""The lengths of a chunk's keys and queries, which are the diagonal of their products with each other."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from plait.core.hopper.primitives import accumulator, column_halves, column_index, fresh, pick, relabel, row_index
from plait.delta.hopper.solve import diagonal_blocks
from plait.delta.hopper.stages import C, Stage, retyped
from plait.delta.portable.gates import NORM_EPS

_SMALL = gl.constexpr(accumulator(C.value))


@gluon.jit
def are_keys() -> gl.tensor:
    """For each row of the products. As a uniform predicate, each use would cost an instruction."""
    return fresh(row_index(2 * C, _SMALL) // C) == 0


@gluon.jit
def start_products(stage: Stage) -> gl.tensor:
    """The raw rows times each other. Tensor cores find their lengths far faster than other units would."""
    rows, nothing = retyped(stage.readers, stage.v.dtype), gl.zeros([2 * C, 2 * C], gl.float32, accumulator(2 * C))
    return warpgroup_mma(rows, rows.permute([1, 0]), nothing, use_acc=False, is_async=True)


@gluon.jit
def measure(started: gl.tensor, is_key: gl.tensor, stage: Stage, NORMALIZE: gl.constexpr) -> gl.tuple:
    """(the rows' products with the keys, their `units`, their `lengths`). The lengths also go into the stage."""
    products, with_queries = column_halves(warpgroup_mma_wait(0, deps=[started]), _SMALL)
    with_own = gl.where(is_key, products, with_queries)
    on_diagonal = row_index(2 * C, accumulator(8)) % 8 == column_index(8, accumulator(8))
    squares = relabel(pick(diagonal_blocks(with_own), on_diagonal, 1), gl.SliceLayout(1, _SMALL))
    units = gl.rsqrt(squares + (NORM_EPS if NORMALIZE else 1e-30))
    if NORMALIZE:
        return products, units[:, None], 1.0
    else:
        lengths = (squares + 1e-30) * units
        stage.lengths.store(lengths)
        return products, units[:, None], lengths[:, None]
