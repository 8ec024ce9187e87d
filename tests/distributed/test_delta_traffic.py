"""What the delta rule and its convolution send, and how often they launch."""

from collections import Counter
from unittest import mock

import pytest
import torch.distributed as dist

from plait import distributed
from plait.core.op import record_choices
from tests.delta import cases
from tests.distributed import sharded
from tests.distributed.sharded import without

HEADS = cases.Heads(1, 12, 8, 4)  # which every group divides
B, M = (4 * HEADS.value_heads * HEADS.key_dim * rows for rows in (HEADS.value_dim, HEADS.key_dim))  # bytes
INPUT = 2 * 40  # bytes of a token in the convolution


def observe(group, name, lengths, layout="contiguous", pooled=True):
    """(the bytes that this rank sent in each round, its own share included; how often it ran each op)"""
    case = cases.prefill_case("gdn", lengths, heads=HEADS) if name == "delta_prefill" else cases.conv_case(lengths)
    sharding = sharded.sharding_of(case, group, layout)
    local = sharded.local_case(case if pooled else without(case, "state", "slots", "has_state"), sharding)
    with (
        mock.patch("plait.distributed.transport.dist", wraps=dist, group=dist.group) as spy,
        record_choices() as choices,
    ):
        spy.GroupMember = dist.GroupMember
        getattr(distributed, name)(**local, sharding=sharding)
    used = {call[0] for call in spy.method_calls}
    assert used <= {"all_to_all_single", "is_available", "is_initialized", "get_backend_config"}
    return [call.args[1].nbytes for call in spy.all_to_all_single.call_args_list], Counter(x.op for x in choices)


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("tokens", [12, 300])
def test_two_rounds_whose_bytes_depend_on_neither_tokens_nor_ranks(ranks, size, tokens):
    first, *later = [sent for sent, _ in ranks.run(size, observe, "delta_prefill", [tokens])]
    replies = B + B * (size - 1) // size  # the final state, and the one before each piece but the first
    assert first == [B, replies]
    assert later == [[B + M, replies]] * (size - 1)


def test_without_a_pool_the_last_piece_sends_no_map(ranks):
    results = ranks.run(3, observe, "delta_prefill", [30], pooled=False)
    assert [sent[0] for sent, _ in results] == [B, B + M, 0]
    assert [ops["delta_prefill"] for _, ops in results] == [1, 2, 2]


@pytest.mark.parametrize("name", ["delta_prefill", "causal_conv"])
def test_whole_sequences_without_a_pool_send_nothing(ranks, name):
    assert ranks.run(2, observe, name, [3, 5, 8], pooled=False) == [([], {name: 1})] * 2


@pytest.mark.parametrize("lengths", [[40], [40] * 5], ids=len)
def test_launches_do_not_grow_with_the_sequences(ranks, lengths):
    for _, ops in ranks.run(4, observe, "delta_prefill", lengths, "zigzag"):
        assert ops == {"delta_prefill": 2, "delta_fold": 1, "delta_correct": 1, "delta_store": 1}


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize("tokens", [12, 300])
def test_the_convolution_sends_a_halo_or_the_final_inputs_in_one_round(ranks, size, tokens):
    *earlier, last = [sent for sent, _ in ranks.run(size, observe, "causal_conv", [tokens])]
    assert earlier == [[3 * INPUT]] * (size - 1)
    assert last == [3 * INPUT * size]
