"""The convolution on real groups equals the reference on the whole batch, in its output and in every rank's pool."""

import functools
from unittest import mock

import pytest
import torch

from plait import reference
from tests.delta import cases
from tests.distributed import sharded
from tests.distributed.ranks import GROUPS
from tests.distributed.sharded import check, dirtied, without
from tests.support import DEVICE, randn

LENGTHS = [2, 0, 41, 1, 7, 5, 9]
SLOTS = [4, 5, 8, 0, -1, 1, 2]
HAS_STATE = [True, False, True, False, True, True, False]


def mixed(**options):
    options = {"slots": SLOTS, "has_state": HAS_STATE, "dtype": torch.float32} | options
    return dirtied(cases.conv_case(LENGTHS, **options))


def packed(group, layout, **options):
    check(group, mixed(**options), layout)


@pytest.mark.parametrize("size", GROUPS)
@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_a_packed_batch(ranks, size, layout):
    ranks.run(size, packed, layout)


def test_the_triton_kernel(ranks):
    ranks.run(3, packed, [3, 0, 62], dtype=torch.bfloat16, backend="triton", check=True)


@pytest.mark.parametrize(("width", "history"), [(4, 4), (2, 9), (1, 0), (1, 2), (7, 6)])
def test_widths_and_histories(ranks, width, history):
    ranks.run(4, packed, "zigzag", width=width, history=history)


def short_pieces(group, layout, tokens):
    for has_state in (True, False):
        check(group, dirtied(cases.conv_case([tokens], has_state=[has_state], dtype=torch.float32)), layout)


@pytest.mark.parametrize(
    ("layout", "tokens"),
    [([1, 1, 1, 1], 4), ([1, 0, 1, 0], 2), ([0, 2, 1, 5], 8), ("zigzag", 8), ("zigzag", 5)],
    ids=str,
)
def test_a_halo_from_several_ranks_and_the_state(ranks, layout, tokens):
    ranks.run(4, short_pieces, layout, tokens)


def dense(group, layout, tokens):
    """As Transformers has it: channels come before tokens in memory."""
    case = cases.conv_case([tokens] * 2, dtype=torch.float32)
    case = without(case, "cu_seqlens") | {"x": case["x"].view(2, tokens, 40)}
    check(group, case, layout, told=layout == "zigzag", prepare=lambda x: x | {"x": x["x"].mT.contiguous().mT})


@pytest.mark.parametrize(("layout", "tokens"), [([6, 0, 2], 8), ([0, 0, 0], 0), ("zigzag", 23)], ids=str)
def test_a_dense_batch(ranks, layout, tokens):
    ranks.run(3, dense, layout, tokens)


OPTIONS = {
    "no pool": lambda case: without(case, "state", "slots", "has_state"),
    "no slots": lambda case: without(case, "slots", "has_state") | {"state": randn(7, 40, 3, dtype=torch.float32)},
    "no bias or activation": lambda case: without(case, "bias") | {"activation": None},
    "pad_slot": lambda case: case | {"slots": case["slots"].clamp(min=0), "pad_slot": 0},
    "a transposed bf16 pool": lambda case: case | {"state": case["state"].bfloat16().mT.contiguous().mT},
}


def with_option(group, option):
    check(group, OPTIONS[option](mixed()), "zigzag")


@pytest.mark.parametrize("option", OPTIONS)
def test_options(ranks, option):
    ranks.run(3, with_option, option)


def under_autocast(group):
    case = cases.conv_case([9], dtype=torch.float16)
    with torch.autocast(DEVICE, torch.bfloat16):
        check(group, case | {"state": case["state"].half()}, "contiguous")


def test_autocast_to_another_dtype_changes_nothing(ranks):
    ranks.run(2, under_autocast)


def slot_out_of_range(group):
    case = cases.conv_case([9, 8], slots=[4, 1], dtype=torch.float32)
    run = functools.partial(sharded.across, sharded.sharding_of(case, group, [4, 13]))
    with mock.patch("plait.core.op.reads_values", return_value=False):
        cases.check_poisoned(run, case, 0, slice(0, 9), reference.causal_conv)


def test_an_unchecked_slot_out_of_range_gives_nan_and_touches_nothing(ranks):
    ranks.run(2, slot_out_of_range, backend="triton")
