"""Where the narrow kernel may split a request in batch-invariant mode.

A request is cut into segments, and a segment into leaves, at places that depend on that request alone. Each leaf is
summed from nothing, a segment's leaves are folded in order, and the segments are merged. The batch decides only who
does what. In a large one a block folds a segment, and in a small one the leaves go to different blocks, and the
merge folds them.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import quotient
from plait.softmax.hopper.jobs import FIELDS, Request

SHORT_ROWS = gl.constexpr(32)  # a request is short if it has at most so many, or a single query
# The most that a segment has, unless a request would get too many. Partial results then cost about a tenth at worst.
SEGMENT_STEPS, _COSTLY_SEGMENT_STEPS = gl.constexpr(16), gl.constexpr(24)
_CHEAP_CELLS = gl.constexpr(2048)  # of a partial result
LEAST_LEAF = gl.constexpr(2)  # steps

# The entries that follow a job in its record. For the last two, see `relay`.
LEAF_STEPS, PART_STEPS, BY_LEAF, RESUMES, YIELDS = (gl.constexpr(FIELDS.value + index) for index in range(5))


class Cuts(NamedTuple):
    """Sizes are in steps."""

    leaf: gl.tensor
    part: gl.tensor  # what has a partial result of its own: a segment, or a leaf
    by_leaf: gl.tensor
    allowed: gl.tensor  # or each tile is one leaf


@gluon.jit
def cut_request(request: Request, most_parts: gl.tensor, share: gl.tensor, F: gl.constexpr) -> Cuts:
    """`share` is the steps that each block has. A request with many rows gets no more segments than one with few."""
    short = (request.used == 1) | (request.used <= SHORT_ROWS // F.group)
    allowed, most_leaves = short, most_parts
    if F.latent:
        allowed |= request.used <= request.steps * (F.keys // 4)
        tiles = gl.maximum(gl.cdiv(request.used * F.group, SHORT_ROWS), 1)
        most_segments = gl.maximum(quotient(gl.cdiv(most_parts, F.leaves), tiles), 1)
        most_leaves = gl.minimum(most_segments * F.leaves, most_parts)
    cheap = request.used <= _CHEAP_CELLS // (F.group * F.value_dim)
    segments = gl.where(cheap, gl.cdiv(request.steps, SEGMENT_STEPS), gl.cdiv(request.steps, _COSTLY_SEGMENT_STEPS))
    leaves = gl.minimum(segments * F.leaves, most_leaves)
    leaf = gl.where(allowed, gl.maximum(quotient(request.steps + leaves - 1, leaves), LEAST_LEAF), request.steps)
    segment = leaf * F.leaves
    by_leaf = allowed & (gl.minimum(segment - leaf, request.steps) > share)  # too long to relay without a wait
    return Cuts(leaf, gl.where(by_leaf, leaf, segment), by_leaf, allowed)


@gluon.jit
def step_at(position: gl.tensor, steps: gl.tensor, cuts: Cuts) -> gl.tensor:
    """The cut nearest to a position in a tile. Its steps lie last to first, for the sake of `relay`."""
    nearest = quotient(gl.maximum(steps - position, 0) + cuts.leaf // 2, cuts.leaf) * cuts.leaf
    return gl.where(position == 0, steps, gl.where(position >= steps, 0, gl.minimum(nearest, steps)))
