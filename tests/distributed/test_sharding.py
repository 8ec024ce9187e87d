import dataclasses
import random
import re
from itertools import accumulate, pairwise

import pytest
import torch

import plait
from plait.distributed import Sharding, layouts
from plait.distributed.sharding import infer_sharding
from tests.distributed.ranks import GROUPS
from tests.support import DEVICE, boundaries, randn

LENGTHS = [0, 37, 1, 0, 2, 90, 5, 0]


def test_every_token_is_on_one_rank_in_the_order_of_the_batch():
    draw = random.Random(0)
    for _ in range(300):
        lengths = [draw.choice([0, 1, 2, 3, 7, 40, 301]) for _ in range(draw.randrange(8))]
        ranks, total = draw.randint(1, 9), sum(lengths)
        cuts = [0, *sorted(draw.randint(0, total) for _ in range(ranks - 1)), total]
        sizes = [stop - start for start, stop in pairwise(cuts)]
        tokens = [(sequence, position) for sequence, length in enumerate(lengths) for position in range(length)]
        for layout, pieces in enumerate([layouts.contiguous(lengths, sizes), layouts.zigzag(lengths, ranks)]):
            held = [[(s, position) for s, start, stop in own for position in range(start, stop)] for own in pieces]
            assert sorted(token for own in held for token in own) == tokens
            assert held == ([sorted(own) for own in held] if layout else [tokens[a:b] for a, b in pairwise(cuts)])
            assert all(piece.size > 0 for own in pieces for piece in own)
            assert all((a.sequence, a.stop) != (b.sequence, b.start) for own in pieces for a, b in pairwise(own))


def test_zigzag_gives_each_rank_a_part_from_each_end():
    assert layouts.zigzag([12], 3) == (((0, 0, 2), (0, 10, 12)), ((0, 2, 4), (0, 8, 10)), ((0, 4, 8),))


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
@pytest.mark.parametrize(
    "lengths",
    [[1_000_003], [900_000, 70_001, 30_000], [500_000] + [999] * 300, [4097] * 65, list(range(0, 9000, 37))],
    ids=["one", "three", "one and many", "equal", "every size"],
)
def test_zigzag_balances_tokens_and_causal_work(lengths, ranks):
    pieces = layouts.zigzag(lengths, ranks)
    for load in (lambda piece: piece.size, lambda piece: piece.stop**2 - piece.start**2):
        loads = [sum(map(load, own)) for own in pieces]
        assert max(loads) <= 1.04 * sum(loads) / ranks


def test_zigzag_cuts_only_what_it_must():
    assert sum(map(len, layouts.zigzag([500_000] + [999] * 300, 8))) == 15 + 300
    assert sum(map(len, layouts.zigzag([4096] * 64, 8))) == 64


def round_trips(group):
    rank, size, total = group.rank(), group.size(), sum(LENGTHS)
    uneven = [0, total - 1, 0, 1][:size] if size == 4 else [0] * (size - 1) + [total]
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in LENGTHS])
    firsts = list(accumulate(LENGTHS, initial=0))
    for options in ({}, {"layout": "zigzag"}, {"sizes": uneven}):
        sharding = Sharding(LENGTHS, group=group, **options)
        assert sharding == Sharding.from_cu_seqlens(boundaries(LENGTHS), group=group, **options)
        rows = [firsts[s] + position for s, start, stop in sharding.pieces[rank] for position in range(start, stop)]
        assert len(rows) == sharding.sizes[rank]
        sharding.positions(DEVICE).add_(1)  # the caller's own
        assert torch.equal(sharding.positions(DEVICE), positions[rows])
        fp8 = randn(2, 3, total).to(torch.float8_e4m3fn)
        for x, dim in ((positions, 0), (randn(3, total, 2).transpose(0, 1), 0), (randn(2, total, 3), 1), (fp8, -1)):
            own = sharding.shard(x, dim)
            assert own.dtype == x.dtype
            assert torch.equal(own.float().movedim(dim, 0), x.float().movedim(dim, 0)[rows])
            whole = sharding.unshard(own, dim)
            assert whole.is_contiguous()
            assert torch.equal(whole.float(), x.float())
    for nothing in ([], [0]):
        sharding = Sharding(nothing, group=group, layout="zigzag")
        assert sharding.unshard(sharding.shard(randn(0, 3))).shape == (0, 3)
    assert infer_sharding("test", randn(1, uneven[rank]), group) == Sharding([total], group=group, sizes=uneven)


@pytest.mark.parametrize("size", GROUPS)
def test_unshard_undoes_shard(ranks, size):
    ranks.run(size, round_trips, check=size == 3)


def refusals(group):
    sharding = Sharding([5, 4], group=group)
    own = sharding.sizes[sharding.rank]
    for call, message in [
        (lambda: Sharding(9, group=group), "lengths is 9, but must be a list of ints"),
        (lambda: Sharding([3, -1], group=group), "lengths[1] is -1, but must be an int, 0 or more"),
        (lambda: Sharding(torch.ones(2), group=group), "lengths[0] is 1.0, but must be an int"),
        (lambda: Sharding([9], group=group, layout="striped"), "layout is 'striped', but must be"),
        (lambda: Sharding([9], group=group, layout="zigzag", sizes=[4, 5]), "the zigzag layout chooses its own"),
        (lambda: Sharding([9], group=group, sizes=[9]), "sizes has 1 entries, but the group has 2 ranks"),
        (lambda: Sharding([9], group=group, sizes=[4, 4]), "sizes add up to 8, but lengths add up to 9"),
        (lambda: Sharding.from_cu_seqlens([5, 9], group=group), "cu_seqlens starts with 5"),
        (lambda: Sharding.from_cu_seqlens([0, 5, 4], group=group), "cu_seqlens falls from 5 to 4 at index 2"),
        (lambda: sharding.shard([0] * 9), "x must be a tensor, got list"),
        (lambda: sharding.shard(randn(9).requires_grad_()), "x needs a gradient"),
        (lambda: sharding.shard(randn(2, 9)), "axis 0 must have the 9 tokens of the whole batch"),
        (lambda: sharding.shard(randn(9), 1), "dim is 1, but x has shape [9]"),
        (lambda: sharding.unshard(randn(9)), f"axis 0 must have the {own} tokens of rank {sharding.rank}"),
    ]:
        with pytest.raises(plait.InputError, match=f"^Sharding.*{re.escape(message)}"):
            call()
    with pytest.raises(dataclasses.FrozenInstanceError):
        sharding.lengths = (9,)


def test_bad_arguments_are_refused(ranks):
    ranks.run(2, refusals)
