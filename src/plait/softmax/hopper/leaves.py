"""Folds the results of a segment's leaves. The narrow kernel and the merge both do, and must get the same bits."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import logarithm, reciprocal


@gluon.jit
def scaled(mix: gl.tensor, factor: gl.tensor) -> gl.tensor:
    """The addition leaves zero with one sign."""
    return gl.fma(mix, factor, 0.0)


@gluon.jit
def weigh_leaf(top: gl.tensor, total: gl.tensor, log: gl.tensor) -> gl.tuple:
    """(top, total, what is kept of the earlier leaves, the weight of this one)"""
    new_top = gl.maximum(top, log)
    kept, weight = gl.exp2(top - new_top), gl.exp2(log - new_top)
    return new_top, gl.fma(total, kept, weight), kept, weight


@gluon.jit
def add_leaf(mix: gl.tensor, kept: gl.tensor, leaf: gl.tensor, weight: gl.tensor) -> gl.tensor:
    return gl.fma(leaf, weight, mix * kept)


@gluon.jit
def close_fold(top: gl.tensor, total: gl.tensor) -> gl.tuple:
    """(log-sum-exp, the factor that `scaled` takes)"""
    return top + logarithm(total), gl.where(total == 0, 0.0, reciprocal(total))
