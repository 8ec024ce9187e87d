"""Folds the results of a segment's leaves. Both kernels and the merge do, and must get the same bits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import logarithm, reciprocal

NO_SCORE = gl.constexpr(-1e30)  # finite, so that a step in which a row sees nothing subtracts no infinities


@gluon.jit
def scaled(mix: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """The addition leaves zero with one sign."""
    return gl.fma(mix, factor, 0.0)


@gluon.jit
def normalise(top: gl.tensor, total: gl.tensor) -> gl.tuple:
    """(log-sum-exp, the factor that `scaled` takes)"""
    return top + logarithm(total), gl.where(total == 0, 0.0, reciprocal(total))


@gluon.jit
def weigh_leaf(earlier: gl.tensor, log: gl.tensor) -> gl.tuple:
    """(log-sum-exp, the share of the earlier leaves, that of this one). Folding in an empty leaf changes no bit."""
    top = gl.maximum(gl.maximum(earlier, log), NO_SCORE)
    kept, weight = gl.exp2(earlier - top), gl.exp2(log - top)
    log, factor = normalise(top, kept + weight)
    return log, kept * factor, weight * factor


@gluon.jit
def add_leaf(mix: gl.tensor, kept: gl.tensor, leaf: gl.tensor, weight: gl.tensor) -> gl.tensor:
    return gl.fma(leaf, weight, mix * kept)
