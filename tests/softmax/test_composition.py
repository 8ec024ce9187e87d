"""The softmax ops under torch.compile, CUDA graphs, streams and devices."""

import pytest
import torch

import plait
from tests.composition import Composes
from tests.softmax.cases import DIM, HEADS, appended, decode, every_option, packed
from tests.support import ints, randn


def attention_case():
    options = every_option()
    cases = (packed(lengths, lengths) | {"sinks": randn(HEADS)} for lengths in ([64, 64], [1, 127]))
    return lambda **tensors: plait.attention(**(options | tensors), return_lse=True), *cases


def decode_case():
    first, second = decode([200, 30]), decode([200, 30])
    second |= {"page_table": second["page_table"].flip(0), "cache_seqlens": ints([1, 170])}
    options = every_option()
    return lambda **tensors: plait.paged_attention(**tensors, **options, num_splits=2, return_lse=True), first, second


def append_case():
    first, second = appended([3, 3], [14, 20]), appended([3, 3], [14, 20])
    return plait.append_kv, first, second | {"cu_seqlens": ints([0, 5, 6]), "cache_seqlens": ints([0, 16])}


def merge_case():
    cases = ({"outs": randn(2, 5, HEADS, DIM), "lses": randn(2, HEADS, 5, dtype=torch.float32)} for _ in range(2))
    return lambda outs, lses: plait.merge_attention(outs.unbind(), lses.unbind()), *cases


class TestSoftmax(Composes):
    @pytest.fixture(params=[attention_case, decode_case, append_case, merge_case])
    def case(self, request):
        return request.param()
