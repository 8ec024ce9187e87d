"""The memory that a launch of attention on Hopper needs beside its arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from plait.core.portable.launch import ceil_div
from plait.core.portable.views import loose_view, view
from plait.softmax.calls import AttentionCall
from plait.softmax.hopper.choices import WIDE_ROWS, all_tiles, short_tiles
from plait.softmax.hopper.forms import Form, Results
from plait.softmax.hopper.jobs import RECORD
from plait.softmax.hopper.relay import Relay, baton_size
from plait.softmax.hopper.segments import LEAST_LEAF, SEGMENT_STEPS


class Scratch(NamedTuple):
    results: Results
    records: Tensor  # the launch's own, and then `part_jobs`
    part_jobs: Tensor  # one for each slot
    relay: Relay


def allocate(call: AttentionCall, form: Form, slots: int, records: int, blocks: int) -> Scratch:
    slots = max(slots, 1)
    parts = call.q.new_empty(slots, form.rows, form.value_dim, dtype=torch.float32)
    logs = parts.new_empty(form.rows, 16 * ceil_div(slots, 16)).transpose(0, 1)  # so that no size recompiles
    results = Results(view(call.out), loose_view(call.lse), view(parts), view(logs))
    jobs, relay = call.q.new_empty(records + slots, RECORD.value, dtype=torch.int32), Relay(None, None)
    if form.segmented and form.rows < WIDE_ROWS:
        batons = parts.new_empty(blocks, baton_size(form.rows, form.value_dim))
        relay = Relay(parts.new_empty(blocks, dtype=torch.int64), batons)
    return Scratch(results, jobs, jobs[records:], relay)


def segment_slots(call: AttentionCall, form: Form, most_parts: int, blocks: int) -> int:
    """The most partial results that a batch can have. Leaves get slots only if a segment is over a block's share."""
    steps = ceil_div(call.capacity, form.keys) + (call.first_key is not None)
    short, most_segments = short_tiles(call, form.rows), ceil_div(most_parts, form.leaves)
    tiles = all_tiles(call, form.rows) if form.latent else short
    segments = min(most_segments, ceil_div(steps, SEGMENT_STEPS.value))
    leaves = min(segments * form.leaves, most_parts, ceil_div(steps, LEAST_LEAF.value))
    all_segments = min(tiles * segments, short * most_segments)
    return min(tiles * leaves, all_segments + blocks * form.leaves) if leaves > 1 else 0
