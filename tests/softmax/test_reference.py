"""The reference itself, against PyTorch's attention and against values worked out by hand."""

import math

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from plait import reference
from plait.softmax.options import SignedWindow
from tests.softmax.cases import DIM, KV_HEADS, decode, dense
from tests.support import assert_close


@pytest.mark.parametrize("causal", [False, True])
def test_agrees_with_pytorch(causal):
    q, k, v = (x.double().cpu() for x in dense(2, 5, 9).values())
    mask = causal_lower_right(5, 9) if causal else None
    expected = scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, enable_gqa=True)
    assert_close(reference.attention(q, k, v, causal=causal), expected.transpose(1, 2), 1e-12)


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"causal": True}, ["111100", "111110", "111111"]),
        ({"window": (1, 1)}, ["001110", "000111", "000011"]),
        ({"window": (1, 1), "causal": True}, ["001100", "000110", "000011"]),
        ({"window": SignedWindow(-1, None)}, ["000011", "000001", "000000"]),
        ({"chunk": 4}, ["111100", "000011", "000011"]),
        ({"chunk": 4, "first_key": torch.tensor([1])}, ["011110", "011110", "000001"]),
        ({"causal": True, "seqused_k": torch.tensor([2])}, ["000000", "100000", "110000"]),
        ({"causal": True, "seqused_q": torch.tensor([2])}, ["111110", "111111", "000000"]),
    ],
)
def test_masks(options, rows):
    out = reference.attention(torch.zeros(1, 3, 1, 1), torch.zeros(1, 6, 1, 1), torch.eye(6)[None, :, None], **options)
    assert ["".join(str(int(weight > 0)) for weight in row) for row in out[0, :, 0]] == rows


def test_sink_is_neither_scaled_nor_capped():
    one = torch.ones(1, 1, 1, 1)
    out, lse = reference.attention(one, one, one, scale=3.0, softcap=2.0, sinks=torch.tensor([5.0]), return_lse=True)
    weight = math.exp(2 * math.tanh(3 / 2))
    assert out.item() == pytest.approx(weight / (weight + math.exp(5)))
    assert lse.item() == pytest.approx(math.log(weight + math.exp(5)))


def test_pages_are_read_in_table_order():
    case = decode([40])
    k, v = (case[name][case["page_table"][0]].view(1, -1, KV_HEADS, DIM)[:, :40] for name in ("k_cache", "v_cache"))
    assert_close(reference.paged_attention(**case), reference.attention(case["q"], k, v), 1e-12)


def test_merged_halves_are_the_whole():
    q, k, v = dense(2, 5, 9).values()
    halves = [reference.attention(q, k[:, keys], v[:, keys], return_lse=True) for keys in (slice(4), slice(4, 9))]
    merged = reference.merge_attention(*zip(*halves, strict=True))
    for actual, expected in zip(merged, reference.attention(q, k, v, return_lse=True), strict=True):
        assert_close(actual, expected, 1e-12)
