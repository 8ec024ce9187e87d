"""Each error of the softmax functions: what it says, and that nothing is written first."""

import math

import pytest
import torch

import plait
from tests.refusals import assert_refused, by_message
from tests.softmax.cases import DIM, E4M3, HEADS, KV_HEADS, appended, dense, in_fp8, packed, paged, scales
from tests.support import ints, randn


def zeros(*shape, dtype=torch.bfloat16):
    return randn(*shape, dtype=dtype).zero_()


@pytest.fixture(autouse=True)
def full_checks(monkeypatch):
    monkeypatch.setenv("PLAIT_CHECK", "1")


@by_message(
    [
        (
            {"k": zeros(2, 9, 4, 256)},
            "k has shape [2, 9, 4, 256], but with cu_seqlens_k it must be packed [tokens, heads, dim]: "
            "pass k.flatten(0, 1), or drop cu_seqlens_k",
        ),
        ({"q": zeros(1, 5, KV_HEADS, 2, DIM)}, "reshape q to three axes"),
        ({"cu_seqlens_q": None}, "must be dense [batch, tokens, heads, dim]: pass cu_seqlens_q if it is packed"),
        ({"cu_seqlens_k": None, "k": zeros(9, DIM)}, "reshape k to four axes"),
        ({"v": None}, "v must be a tensor, got NoneType"),
        ({"v": zeros(8, KV_HEADS, DIM)}, "with kv_tokens = 9 as in k"),
        ({"v": zeros(9, 1, DIM)}, "with kv_heads = 2 as in k"),
        ({"k": zeros(9, KV_HEADS, 32)}, "with dim = 64 as in q"),
        ({"k": zeros(9, 3, DIM), "v": zeros(9, 3, DIM)}, "q has 4 heads, which is not a multiple of the 3 heads of k"),
        ({"k": zeros(9, 0, DIM), "v": zeros(9, 0, DIM)}, "kv_heads is 0"),
        ({"q": zeros(5, HEADS, 0), "k": zeros(9, KV_HEADS, 0)}, "dim is 0"),
        ({"q": zeros(5, HEADS, DIM).double()}, "q has dtype float64"),
        ({"k": zeros(9, KV_HEADS, DIM).half()}, "k has dtype float16, but must be bfloat16"),
        ({"v": zeros(9, KV_HEADS, DIM).to("meta")}, "v is on meta"),
        ({"q": zeros(5, HEADS, DIM).requires_grad_()}, "q needs a gradient"),
        ({"cu_seqlens_q": [0, 2, 5]}, "cu_seqlens_q must be a tensor, got list"),
        ({"cu_seqlens_q": ints([0, 2, 5]).float()}, "cu_seqlens_q has dtype float32"),
        ({"cu_seqlens_q": ints([])}, "cu_seqlens_q is empty"),
        ({"cu_seqlens_k": ints([0, 9])}, "cu_seqlens_k describes 1 requests, but cu_seqlens_q has 2"),
        ({"seqused_q": ints([1])}, "seqused_q has shape [1]"),
        ({"seqused_k": ints([1])}, "seqused_k has shape [1]"),
        ({"first_key": ints([1])}, "first_key has shape [1]"),
        ({"sinks": zeros(KV_HEADS)}, "one logit for each query head"),
        ({"qv": zeros(5, HEADS, 32)}, "qv has shape [5, 4, 32], but must be [q_tokens, heads, value_dim]"),
        ({"qv": zeros(5, HEADS, DIM).half()}, "qv has dtype float16, but must be bfloat16"),
        (dict.fromkeys(("qv", "out"), zeros(5, HEADS, DIM)), "out is written, but overlaps qv"),
        ({"k": zeros(9, KV_HEADS, DIM).to(E4M3)}, "v has dtype bfloat16, but must be float8_e4m3fn"),
        ({"v": zeros(9, KV_HEADS, DIM).to(E4M3)}, "v has dtype float8_e4m3fn, but must be bfloat16"),
        ({"q": zeros(5, HEADS, DIM).to(E4M3)}, "q has dtype float8_e4m3fn"),
        ({"k": zeros(9, KV_HEADS, DIM).to(torch.float8_e5m2)}, "the only FP8 format is float8_e4m3fn"),
        ({"v_scale": scales()}, "v_scale is given, but k has dtype bfloat16: drop v_scale"),
        ({"out": zeros(5, HEADS, 32)}, "give it q's layout and v's head size"),
        ({"out": zeros(5, HEADS, DIM).half()}, "out has dtype float16, but must be bfloat16 or float32"),
        ({"out": zeros(1, HEADS, DIM).expand(5, -1, -1)}, "out is written, but is an expanded view"),
        (dict.fromkeys(("q", "out"), zeros(5, HEADS, DIM)), "out is written, but overlaps q"),
        ({"scale": math.nan}, "scale is nan, but must be a finite number"),
        ({"scale": math.inf}, "scale is inf"),
        ({"scale": torch.tensor(1.0)}, "pass a Python float"),
        ({"softcap": -1.0}, "softcap is -1.0, but must be 0 or more"),
        ({"softcap": math.inf}, "softcap is inf"),
        ({"window": 128}, "window is 128, but must be a pair (left, right)"),
        ({"window": (1, 2, 3)}, "pass (W - 1, 0)"),
        ({"window": (-1, 0)}, "pass None for an open side"),
        ({"window": (4, -1)}, "window is (4, -1)"),
        ({"window": (4.5, 0)}, "each side must be an int"),
        ({"chunk": 0}, "chunk is 0, but must be an int, 1 or more: pass None"),
        ({"chunk": True}, "chunk is True"),
        ({"num_splits": 0}, "num_splits is 0, but must be an int, 1 or more: pass None"),
    ]
)
def test_attention_metadata(change, message):
    assert_refused(plait.attention, packed([2, 3], [4, 5]) | {"out": randn(5, HEADS, DIM)} | change, message)


def test_dense_batches_must_agree():
    assert_refused(plait.attention, dense(2, 3, 3) | {"q": zeros(3, 3, HEADS, DIM)}, "with requests = 3 as in q")


@by_message(
    [
        ({"cu_seqlens_q": ints([1, 2, 5])}, "cu_seqlens_q starts with 1"),
        ({"cu_seqlens_q": ints([0, 2, 6])}, "cu_seqlens_q[2] is 6, but there are 5 tokens"),
        ({"cu_seqlens_k": ints([0, 5, 4])}, "cu_seqlens_k falls from 5 to 4"),
        ({"seqused_q": ints([3, 3])}, "seqused_q[0] is 3, but must be from 0 to 2"),
        ({"seqused_k": ints([4, 6])}, "seqused_k[1] is 6, but must be from 0 to 5"),
        ({"seqused_k": ints([-1, 5])}, "seqused_k[0] is -1"),
        ({"first_key": ints([0, -1])}, "first_key[1] is -1"),
        ({"first_key": ints([3, 0]), "seqused_k": ints([2, 5])}, "first_key[0] is 3, but must be from 0 to 2"),
    ]
)
def test_attention_values(backend, change, message):
    assert_refused(plait.attention, packed([2, 3], [4, 5]) | {"out": randn(5, HEADS, DIM)} | change, message)


# Both cases below have 5 pages of 16 keys, and a table of 3 columns.
CACHE_ERRORS = [
    ({"k_cache": zeros(80, KV_HEADS, DIM)}, "a flat cache takes .unflatten(0, (-1, page_size))"),
    ({"v_cache": zeros(5, 8, KV_HEADS, DIM)}, "with page_size = 16 as in k_cache"),
    ({"k_cache": zeros(5, 16, KV_HEADS, DIM).float()}, "k_cache has dtype float32, but must be bfloat16"),
    (dict.fromkeys(("k_cache", "v_cache"), zeros(5, 0, KV_HEADS, DIM)), "page_size must be at least 1"),
    ({"k_scale": scales()}, "k_scale is given, but k_cache has dtype bfloat16"),
    ({"page_table": ints([[1, 2, 3]])}, "one row of pages for each request"),
    ({"cache_seqlens": ints([0, 4, 24])}, "one length for each request, not totals"),
    ({"cache_seqlens": 20}, "cache_seqlens must be a tensor, got int"),
    ({"cache_seqlens": ints([4, 49])}, "cache_seqlens[1] is 49, but must be from 0 to 48"),
    ({"cache_seqlens": ints([-1, 20])}, "cache_seqlens[0] is -1"),
    ({"page_table": ints([[1, -1, -1], [2, -1, -1]])}, "page_table[1, 1] is -1, but the cache has 5 pages"),
    ({"page_table": ints([[5, -1, -1], [2, 3, -1]])}, "page_table[0, 0] is 5"),
]


@by_message([*CACHE_ERRORS, ({"q": zeros(5, 3, DIM)}, "not a multiple of the 2 heads of k_cache")])
def test_paged_attention(backend, change, message):
    assert_refused(plait.paged_attention, paged([2, 3], [4, 20]) | change, message)


@by_message(
    [
        *CACHE_ERRORS,
        ({"k": zeros(1, 5, KV_HEADS, DIM)}, "pass k.flatten(0, 1), or drop cu_seqlens"),
        ({"v": zeros(5, KV_HEADS, 32)}, "with value_dim = 32 as in v"),
        ({"cu_seqlens": ints([0, 2, 6])}, "cu_seqlens[2] is 6"),
        ({"cache_seqlens": ints([4, 46])}, "request 1 would grow from 46 to 49 keys, but a row of page_table holds 48"),
        ({"page_table": ints([[1, -1, -1], [2, 1, -1]])}, "two new tokens to row 4 of page 1"),
        (dict.fromkeys(("k_cache", "v_cache"), zeros(5, 16, KV_HEADS, DIM)), "overlaps v_cache"),
    ]
)
def test_append_kv(backend, change, message):
    assert_refused(plait.append_kv, appended([2, 3], [4, 20]) | change, message)


FP8_ERRORS = [
    ({"k_cache": zeros(5, 16, KV_HEADS, DIM).to(torch.float8_e4m3fnuz)}, "k_cache has dtype float8_e4m3fnuz, but the"),
    ({"v_cache": zeros(5, 16, KV_HEADS, DIM)}, "v_cache has dtype bfloat16, but must be float8_e4m3fn"),
    ({"k_scale": 0.5}, "k_scale must be a tensor, got float: pass an fp32 tensor"),
    ({"k_scale": scales(HEADS)}, "k_scale has shape [4], but must be [kv_heads]"),
    ({"v_scale": scales(3, KV_HEADS)}, "v_scale has shape [3, 2], but must be [requests, kv_heads]"),
    ({"v_scale": scales(1, 1, 1)}, "pass one scale, one for each KV head, or [requests, kv_heads]"),
    ({"v_scale": scales().bfloat16()}, "v_scale has dtype bfloat16, but must be float32"),
    ({"k_scale": scales().to("meta")}, "k_scale is on meta"),
]


@by_message([*FP8_ERRORS, ({"q": zeros(5, HEADS, DIM).float()}, "k_cache is FP8, which needs 16-bit activations")])
def test_attention_on_an_fp8_cache(change, message):
    assert_refused(plait.paged_attention, in_fp8(paged([2, 3], [4, 20])) | change, message)


@by_message(
    [
        *FP8_ERRORS,
        (dict.fromkeys("kv", zeros(5, KV_HEADS, DIM).float()), "needs 16-bit activations, but they are float32"),
        (dict.fromkeys("kv", zeros(5, KV_HEADS, DIM).to(E4M3)), "k and v are already FP8"),
    ]
)
def test_append_to_an_fp8_cache(change, message):
    assert_refused(plait.append_kv, in_fp8(appended([2, 3], [4, 20])) | change, message)


PART, LSE = zeros(5, HEADS, DIM), zeros(HEADS, 5, dtype=torch.float32)


@by_message(
    [
        ({"outs": None}, "outs must be a sequence of tensors or a stack of them, got NoneType"),
        ({"outs": [], "lses": []}, "pass at least one part"),
        ({"lses": [LSE]}, "outs has 2 parts and lses has 1"),
        ({"outs": [None, PART]}, "outs[0] must be a tensor"),
        ({"outs": [PART, PART[:4]]}, "outs[1] has shape [4, 4, 64]"),
        ({"outs": PART[:2]}, "must be [parts, tokens, heads, dim]"),
        ({"lses": [LSE.T, LSE.T]}, "an lse with heads last needs .transpose(-1, -2)"),
        ({"lses": [LSE, LSE.bfloat16()]}, "lses[1] has dtype bfloat16, but must be float32"),
        ({"out": PART[None]}, "give it the shape of one part"),
    ]
)
def test_merge_attention(change, message):
    assert_refused(plait.merge_attention, {"outs": [PART, PART], "lses": [LSE, LSE]} | change, message)
