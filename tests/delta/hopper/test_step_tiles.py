"""A step, at a batch size for each choice of tiles."""

import pytest
import torch

import plait
from tests.delta import cases
from tests.delta.cases import Heads, check, decode_case, fused, with_ring

pytestmark = [
    pytest.mark.gluon_too,
    pytest.mark.usefixtures("unchecked_kernels"),
    pytest.mark.parametrize("kernels", ["hopper"], indirect=True),
]

POOLS = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


def batch(rule, requests, heads, dtype, spare):
    """On shuffled slots, with both kinds of padding last."""
    slots = torch.randperm(requests + spare)[:requests].tolist()
    case = decode_case(rule, requests, slots=[*slots[:-1], -1], heads=heads)
    return case | {"state": cases.pool(requests + spare, heads, dtype), "pad_slot": slots[-2]}


@POOLS
@pytest.mark.parametrize(
    ("requests", "spare"), [(3, 1), (9, 1), (66, 1), (66, 66)], ids=["few", "two waves", "full pool", "half empty"]
)
@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_bare(rule, requests, spare, dtype):
    check(plait.delta_decode, batch(rule, requests, Heads(16, 32, 128, 128), dtype, spare))


@POOLS
@pytest.mark.parametrize("requests", [5, 9, 17], ids=["quarters", "halves", "whole heads"])
@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_on_a_ring(rule, requests, dtype):
    case = batch(rule, requests, Heads(4, 8, 128, 128), dtype, 1)
    check(plait.delta_decode, with_ring(case, 16, [15 - 7 * request % 16 for request in range(requests)]))


@POOLS
@pytest.mark.parametrize("group", [1, 2, 3, 4])
def test_fused_blocks_of_one_or_more_heads(group, dtype):
    check(plait.delta_decode, fused(batch("gdn softplus", 40, Heads(8, 8 * group, 128, 128), dtype, 20)))
