"""How the wide kernel splits a tile's keys in batch-invariant mode.

A tile is one segment, cut into leaves at places that depend on its request alone. In a small batch they go to
different blocks, and the merge folds them. In a large one they are a chain of jobs for one block. Its registers cannot
hold a tile twice, so it keeps the result so far in the slot of its own number.
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from plait.core.hopper.primitives import column_index, fresh, relabel
from plait.core.portable.views import at
from plait.softmax.hopper.forms import Results
from plait.softmax.hopper.jobs import KEY, PART, SLOT, STEPS, Job, Request, locate_rows
from plait.softmax.hopper.leaves import add_leaf, scaled, weigh_leaf
from plait.softmax.hopper.rings import entry_of, with_entry
from plait.softmax.hopper.segments import LEAF_STEPS, RESUMES

CHAIN_LEAVES = 16  # at most
LEAST_LINK = tl.constexpr(64)  # steps of a leaf. A fold takes as long as about eight


@triton.jit
def count_leaves(
    request: Request, kv_heads: tl.tensor, blocks: tl.tensor, most: tl.tensor, F: tl.constexpr
) -> tl.tensor:
    """No more than the request needs to fill the GPU alone."""
    tiles = tl.maximum((request.used * F.group + F.rows - 1) // F.rows, 1)
    leaves = tl.minimum(blocks // kv_heads // tiles, request.steps // LEAST_LINK)
    return tl.maximum(tl.minimum(leaves, most), 1)


@gluon.jit
def split_off_leaf(record: gl.tensor, F: gl.constexpr) -> gl.tuple:
    """(the record of a job's first leaf, that of the rest, whether there is any)"""
    steps, leaf = entry_of(record, STEPS), entry_of(record, LEAF_STEPS)
    first = gl.where(steps > leaf, with_entry(with_entry(record, STEPS, leaf), SLOT, gl.program_id(0)), record)
    rest = with_entry(with_entry(record, STEPS, steps - leaf), KEY, entry_of(record, KEY) + leaf * F.keys)
    return first, with_entry(with_entry(rest, PART, 1), RESUMES, 1), steps > leaf


@gluon.jit
def weigh_link(log: gl.tensor, rows: gl.tensor, results: Results) -> gl.tuple:
    return weigh_leaf(gl.load(at(results.part_logs, (gl.program_id(0), fresh(rows)))), log)


@gluon.jit
def add_link(
    leaf: gl.tensor, kept: gl.tensor, weight: gl.tensor, job: Job, rows: gl.tensor, results: Results, F: gl.constexpr
) -> gl.tensor:
    """Each thread loads what it stored itself."""
    LAYOUT: gl.constexpr = leaf.type.layout
    BY_ROW: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    rows = relabel(fresh(rows), BY_ROW)
    cells = at(results.parts, (gl.program_id(0), rows))[:, None] + column_index(F.value_dim, LAYOUT)
    earlier = gl.load(cells, (locate_rows(job, rows, F)[0] < job.length)[:, None], 0.0)
    return scaled(add_leaf(earlier, relabel(kept, BY_ROW)[:, None], leaf, relabel(weight, BY_ROW)[:, None]), 1.0)
