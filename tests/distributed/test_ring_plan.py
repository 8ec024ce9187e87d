"""The ring's plans, checked pair by pair against the mask, with no processes."""

import random
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from plait.distributed import layouts
from plait.distributed.ring.plan import plan_ring
from plait.distributed.ring.route import bytes_sent
from plait.distributed.ring.runs import Mask
from plait.softmax.options import FAR

CAUSAL = Mask(right=0)


def plans(pieces, mask, packs=True):
    shardings = (SimpleNamespace(pieces=pieces, rank=rank, _cache={}) for rank in range(len(pieces)))
    return [plan_ring(sharding, mask, packs, "cpu") for sharding in shardings]


def within(p, j, left, right):
    return (p - j <= (FAR if left is None else left)) & (j - p <= (FAR if right is None else right))


def requests(launch):
    """The rows of each one's queries and keys."""
    sides = []
    for side, rows in (("q", launch.queries), ("k", launch.keys)):
        starts = launch.lengths[f"cu_seqlens_{side}"].tolist() if launch.lengths else [0, rows.stop - rows.start]
        used = launch.lengths[f"seqused_{side}"].tolist() if launch.lengths else starts[1:]
        assert starts[-1] == rows.stop - rows.start
        assert all(count <= stop - start for count, (start, stop) in zip(used, pairwise(starts), strict=True))
        sides.append([rows.start + start + np.arange(count) for start, count in zip(starts, used, strict=False)])
    return zip(*sides, strict=True)


def check_ring(lengths, pieces, mask, packs):
    """Plays the plans on token numbers."""
    sequence, position = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
    visible = (sequence[:, None] == sequence) & within(position[:, None], position, mask.left, mask.right)
    visible &= position[:, None] // (mask.chunk or FAR) == position // (mask.chunk or FAR)
    firsts, ranks = np.cumsum([0, *lengths]), len(pieces)
    own = [np.array([firsts[s] + i for s, start, stop in its for i in range(start, stop)], int) for its in pieces]
    counted, opened, sent = np.zeros(visible.shape, int), np.zeros(len(visible), int), [0] * ranks
    everyone = plans(pieces, mask, packs)
    held, cargo = own, [tokens[plan.departing if type(plan.departing) is slice else plan.departing.numpy()]
                        for tokens, plan in zip(own, everyone, strict=True)]  # fmt: skip
    for step in range(ranks):
        for rank, plan in enumerate(everyone):
            launches, sends, _ = plan.steps[step]
            for launch in launches:
                assert all(side is None or side >= 0 for side in launch.window)
                opened[own[rank][launch.queries]] += launch.opens
                assert (opened[own[rank][launch.queries]] == 1).all()
                for queries, keys in requests(launch):
                    p = np.arange(len(keys) - len(queries), len(keys))
                    keeps = within(p[:, None], np.arange(len(keys)), *launch.window)
                    assert keeps.any(1).all(), "a query that sees nothing is computed"
                    counted[np.ix_(own[rank][queries], held[rank][keys])] += keeps
            later = [token for hops in range(1, ranks - step) for token in own[(rank + hops) % ranks]]
            origin = own[rank - step]
            assert sorted(cargo[rank][:sends]) == list(origin[visible[np.ix_(later, origin)].any(0)])
            assert sends == everyone[(rank + 1) % ranks].steps[step].received
            sent[rank] += sends
        held = cargo = [cargo[rank - 1][: plan.steps[step].received] for rank, plan in enumerate(everyone)]
    assert np.array_equal(counted, visible)
    assert (opened == 1).all()
    assert bytes_sent(pieces, mask, 3) == [3 * tokens for tokens in sent]


def test_each_visible_pair_is_computed_once_and_only_needed_keys_travel():
    draw = random.Random(0)
    for _ in range(400):
        lengths = [draw.choice([0, 1, 2, 5, 13, 24, 41]) for _ in range(draw.randint(1, 4))]
        ranks, total = draw.randint(1, 6), sum(lengths)
        cuts = [0, *sorted(draw.randint(0, total) for _ in range(ranks - 1)), total]
        uneven = layouts.contiguous(lengths, [stop - start for start, stop in pairwise(cuts)])
        left, right = draw.choice([FAR, FAR, 0, 1, 4, 11, 30]), draw.choice([FAR, 0, 0, 1, 4, 11])
        mask = Mask(left, right, draw.choice([0, 0, 0, 1, 6, 16]))
        check_ring(lengths, draw.choice([uneven, layouts.zigzag(lengths, ranks)]), mask, packs=draw.random() < 0.8)


@pytest.mark.parametrize(("mask", "most"), [(CAUSAL, 1), (Mask(), 1), (Mask(300, 0), 6), (Mask(FAR, 0, 256), 4)])
@pytest.mark.parametrize("sequences", [1, 5, 400])
def test_launches_do_not_grow_with_the_batch(mask, most, sequences):
    lengths = [int(200_000 * 0.99**index) for index in range(sequences)]
    lengths = [length // 20 for length in lengths] if mask.chunk else lengths
    for pieces in (layouts.zigzag(lengths, 4), layouts.contiguous(lengths, layouts.even_sizes(sum(lengths), 4))):
        assert max(len(step.launches) for plan in plans(pieces, mask) for step in plan.steps) <= most


def test_a_dense_zigzag_takes_one_launch_a_step():
    for plan in plans(layouts.zigzag([1001], 8), CAUSAL, packs=False):
        assert [len(step.launches) for step in plan.steps] == [1] * 8


def test_bytes_of_the_usual_cases():
    even, zigzag = layouts.contiguous([400], [100] * 4), layouts.zigzag([400], 4)
    assert bytes_sent(even, Mask(), 1) == [300] * 4
    assert bytes_sent(even, CAUSAL, 1) == [100, 200, 300, 0]
    assert bytes_sent(even, Mask(10, 0), 1) == [10, 10, 10, 0]
    assert bytes_sent(zigzag, CAUSAL, 1) == [250, 250, 250, 300]  # nobody else sees the last tokens, on rank 0
    assert bytes_sent(layouts.zigzag([100] * 4, 4), CAUSAL, 1) == [0] * 4
