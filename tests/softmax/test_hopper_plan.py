"""The wide kernel's list of jobs. Its plan is plain Triton, so it runs in the interpreter."""

import itertools
import random
from collections import defaultdict
from unittest import mock

import pytest

import plait
from plait.core.portable.launch import Gpu, Launch
from plait.softmax.hopper import attention, plan
from plait.softmax.hopper.choices import WIDE_ROWS, Pass, wide_form
from plait.softmax.hopper.jobs import WHOLE
from plait.softmax.options import FAR
from tests.softmax.dealing import call_of, unpack
from tests.support import DEVICE

pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="reads the plan from the interpreter")


def planned(requests, processors, left=None):
    """(form, the jobs of each tile), once their slots are checked."""
    call, scratches, allocate = call_of("256", requests, window=(left, None)), [], attention.allocate
    with (
        mock.patch.object(attention, "describe", lambda device: Gpu(processors, 227 << 10, 90, True)),
        mock.patch.object(attention, "allocate", lambda *xs: scratches.append(allocate(*xs)) or scratches[0]),
        mock.patch.multiple(plan, gdc_wait=mock.DEFAULT, gdc_launch_dependents=mock.DEFAULT),
        mock.patch.object(Launch, "run"),
    ):
        attention._wide_launches(call, Pass(WIDE_ROWS, 0, FAR), 1)[0]()
    ((_, records, part_jobs, _),), form, tiles = scratches, wide_form(call), defaultdict(list)
    count, parts = (int(records[0, entry.value]) for entry in (plan.JOB_COUNT, plan.PART_COUNT))
    assert 1 + count <= len(records) - len(part_jobs)
    jobs = [unpack(record) for record in records[1 : 1 + count].numpy()]
    for job in sorted(jobs, key=lambda job: job.part):
        tiles[job.request, job.offset, job.head].append(job)
    written, listed = sorted(job.slot for job in jobs if job.slot != WHOLE), part_jobs[:parts].numpy()
    assert written == [unpack(record).slot for record in listed] == sorted(set(written))
    assert all(processors * form.segmented <= slot < len(part_jobs) for slot in written)
    assert len(part_jobs) >= processors or not any(len(leaves_of([job], form)) > 1 for job in jobs)
    return form, tiles


def leaves_of(jobs, form):
    """The (first key, end) of each piece that is summed from nothing."""
    return [
        (job.key + step * form.keys, job.key + min(step + size, job.steps) * form.keys)
        for job in jobs
        for size in [job.leaf_steps if form.segmented else job.steps]
        for step in range(0, job.steps if job.key_count else 0, size)
    ]


@pytest.mark.parametrize("invariant", [False, True])
def test_each_tile_reads_its_keys_once(invariant):
    dice = random.Random(invariant)
    for _ in range(8):
        queries = dice.choices([5, 16, 40, 130], k=dice.choice([1, 2, 5]))
        requests = [(count, count + round(40_000 ** dice.uniform(0.7, 1))) for count in queries]
        left = dice.choice([None, None, 9000])
        with plait.batch_invariant(invariant):
            form, tiles = planned(requests, dice.choice([7, 16, 132]), left)
        offsets = [range(0, count * form.group, form.rows) for count in queries]
        assert set(tiles) == {(r, offset, head) for r, own in enumerate(offsets) for offset in own for head in (0, 1)}
        for (request, offset, _), jobs in tiles.items():
            (count, keys), leaves = requests[request], leaves_of(jobs, form)
            first, end = offset // form.group, min((offset + form.rows) // form.group, count)
            assert all(a[1] == b[0] for a, b in itertools.pairwise(leaves))
            assert leaves[0][0] <= (0 if left is None else max(keys - count + first - left, 0))
            assert leaves[-1][1] >= keys - count + end


@pytest.mark.parametrize("left", [None, 13_000])
def test_a_request_has_the_same_leaves_whether_they_are_spread_or_chained(left):
    with plait.batch_invariant():
        form, alone = planned([(20, 20_000)], 16, left)
        crowded = planned([(20, 20_000), (300, 30_000)], 16, left)[1]
    for tile, jobs in alone.items():
        assert len(jobs) > len(crowded[tile]) == 1
        assert leaves_of(jobs, form) == leaves_of(crowded[tile], form)
