"""How the narrow kernel shares out a batch. On a GPU, a fault here would be a hang or a stray write."""

import itertools
import random
from collections import defaultdict

import pytest
import torch

import plait
from tests.softmax.dealing import SHAPES, call_of, deal_call


def random_requests(dice, most):
    longest = dice.choice([300, 1500, 5000, 40_000])
    sizes = dice.choice([[1], [1], [2], [1, 1, 2, 4], [0, 1, 1, 3, 9], [4, 4, 30]])
    count = round(most ** dice.random())
    keys = dice.choice([[longest] * count, [round(longest ** dice.uniform(0.6, 1)) for _ in range(count)]])
    return [(1, longest)] + [(dice.choice(sizes), x) for x in keys[1:]]


def tile_of(job):
    return job.request, job.offset, job.head


def end_of(job, form):
    return job.key + job.steps * form.keys


def by_tile(dealt):
    tiles = defaultdict(list)
    for job in sorted(itertools.chain(*dealt.jobs), key=lambda job: job.key):
        tiles[tile_of(job)].append(job)
    return tiles


def check_keys_are_read_once(launches, shape, requests, left):
    heads, rows = SHAPES[shape][0], []
    for dealt in launches:
        form = dealt.form
        for (request, offset, head), jobs in by_tile(dealt).items():
            queries, keys = requests[request]
            own = range(offset, min(offset + form.rows, queries * form.group))
            rows += [(request, head * form.group + row % form.group, row // form.group) for row in own]
            first, last = (keys - queries + row // form.group for row in (own[0], own[-1]))
            jobs = [job for job in jobs if job.key_count]
            assert all(end_of(a, form) == b.key for a, b in itertools.pairwise(jobs))
            assert jobs[0].key <= (0 if left is None else max(first - left, 0))
            assert end_of(jobs[-1], form) > last
    every = [(r, h, t) for r, (queries, _) in enumerate(requests) for h in range(heads) for t in range(queries)]
    assert sorted(rows) == every


def check_batons(dealt):
    """A block waits only for the one before it, which yields with its first job. No flag is left up."""
    for before, jobs in itertools.pairwise([[], *dealt.jobs, []]):
        given, taken = [job for job in before if job.yields], [job for job in jobs if job.resumes]
        assert given in ([], before[:1])
        assert [(*tile_of(job), job.slot) for job in given] == [(*tile_of(job), job.slot) for job in taken]
        assert all(job.steps <= job.part_steps for job in given + taken)


def check_partial_results(dealt):
    """Each has a slot of its own within the scratch, and the merge hears of it once."""
    written = []
    for job in itertools.chain(*dealt.jobs):
        if job.parts > 1 and not job.yields:
            parts = len(range(0, job.steps, job.part_steps or job.steps))
            written += [(job.slot + later, *tile_of(job), job.part + later) for later in range(parts)]
    assert sorted(written) == sorted((job.slot, *tile_of(job), job.part) for _, job in dealt.listed)
    slots, entries = [slot for slot, *_ in written], sorted(entry for entry, _ in dealt.listed)
    for used in (slots, entries):
        assert len(set(used)) == len(used)
        assert all(0 <= x < dealt.slots for x in used)
    for _, job in dealt.listed:
        assert {(job.slot - job.part + part, *tile_of(job), part) for part in (0, job.parts - 1)} <= set(written)
    if dealt.form.segmented:  # nothing clears this list
        assert dealt.counts == [len(entries)]
        assert entries == list(range(len(entries)))


def check_batch(shape, requests, processors, left=None, **options):
    launches = deal_call(call_of(shape, requests, window=(left, None), **options), processors)
    taken = [any(x.batch.least <= queries <= x.batch.most for x in launches) for queries, _ in requests]
    narrow = [(queries * is_taken, keys) for (queries, keys), is_taken in zip(requests, taken, strict=True)]
    check_keys_are_read_once(launches, shape, narrow, left)
    for dealt in launches:
        check_batons(dealt)
        check_partial_results(dealt)
    return launches


def check_bad_lengths(shape, dice, most, processors):
    requests = random_requests(dice, most)
    keys, tokens = requests[0][1], sum(queries for queries, _ in requests)
    first_key, used = (torch.tensor([dice.randrange(limit) for _ in requests]) for limit in (200, 3))
    with plait.batch_invariant():
        call = call_of(shape, requests, first_key=first_key, seqused_q=dice.choice([None, used]))
        for x, limit in ((call.cu_seqlens_q, tokens), (call.seqused_k, keys), (call.first_key, keys)):
            x[dice.randrange(len(x))] = dice.choice([-(2**31), -1, dice.randrange(2 * limit), 2**31 - 1])
        for dealt in deal_call(call, processors):
            check_batons(dealt)
            check_partial_results(dealt)


def order_of_sums(launches, request):
    """Of a request's first tile: its segments, each as the keys at which its leaves start."""
    (dealt,) = (dealt for dealt in launches if (request, 0, 0) in by_tile(dealt))
    form, jobs, parts = dealt.form, by_tile(dealt)[request, 0, 0], defaultdict(list)
    for job in jobs:
        for step in range(0, job.steps, job.leaf_steps):
            part = job.part + step // job.part_steps
            parts[part // form.leaves if job.by_leaf else part].append(job.key + step * form.keys)
    return list(parts.values())


@pytest.mark.parametrize("mode", ["usual", "num_splits", "invariant"])
@pytest.mark.parametrize("shape", SHAPES)
def test_random_batches(shape, mode):
    dice = random.Random(shape + mode)
    for _ in range(4):
        options = {"left": dice.choice([None, None, 700]), "num_splits": None}
        if mode == "num_splits":
            options["num_splits"] = dice.choice([1, 2, 5, 16, 200])
        with plait.batch_invariant(mode == "invariant"):
            check_batch(shape, random_requests(dice, 8), dice.choice([3, 7, 16]), **options)


@pytest.mark.parametrize("shape", ["256", "latent 12", "latent 32"])
def test_a_request_is_summed_in_one_order_whoever_folds(shape):
    """On a GPU of full size, from one request to more than a round of the scan for a block's first."""
    orders, jobs = [], []
    with plait.batch_invariant():
        for others in ([], [(1, 3000)] * 71, [(2, 900), (1, 200)] * 70):
            launches = check_batch(shape, [*others, (1, 9000)], 132)
            orders.append(order_of_sums(launches, len(others)))
            jobs += [job for dealt in launches for own in dealt.jobs for job in own]
    assert len(orders[0]) > 1
    assert orders == [orders[0]] * len(orders)
    assert any(job.resumes for job in jobs)
    assert any(job.by_leaf for job in jobs)


@pytest.mark.parametrize("keys", [256, 512])
def test_short_requests_that_fill_the_blocks_have_no_partial_results(keys):
    with plait.batch_invariant():
        (dealt,) = check_batch("latent 32", [(1, keys)] * 16, 16)
    assert not dealt.listed


@pytest.mark.parametrize("shape", ["256", "latent 12", "latent 32"])
def test_bad_lengths_leave_no_block_waiting(shape):
    dice = random.Random(shape)
    for _ in range(6):
        check_bad_lengths(shape, dice, 8, 7)
