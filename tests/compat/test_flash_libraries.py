"""The functions of FlashAttention 2, 3 and 4 that take no cache to append to."""

import inspect
from unittest import mock

import pytest
import torch

from plait import reference
from plait.compat import flash_attn2 as fa2
from plait.compat import flash_attn3 as fa3
from plait.compat import flash_attn4 as fa4
from plait.compat import sglang
from tests.compat.cases import phrase_id, raises
from tests.compat.flash_cases import E4M3, assert_both_close, descaled, descales
from tests.softmax.cases import DIM, HEADS, KV_HEADS, decode, dense, packed, paged
from tests.support import assert_close, boundaries, ints, randn

NATIVE = {"scale": 0.2, "causal": True, "window": (9, None), "softcap": 4.0, "return_lse": True}
FA2_OPTIONS = 0.0, 0.2, True, (9, -1), 4.0, None, False, True  # the same, in FA2's order from dropout_p on

FA2_TAIL = (
    "dropout_p=0.0 softmax_scale causal=False window_size=(-1,-1) softcap=0.0 alibi_slopes deterministic=False "
    "return_attn_probs=False"
)
FA3_DESCALES = "q_descale k_descale v_descale"
FA3_MASK = "window_size=(-1,-1) attention_chunk=0 softcap=0.0"
FA3_TAIL = (
    f"softmax_scale causal=False qv {FA3_DESCALES} {FA3_MASK} num_splits=1 pack_gqa deterministic=False sm_margin=0 "
    "return_attn_probs=False"
)
FA4_MIDDLE = (
    "softmax_scale causal=False window_size=(None,None) learnable_sink softcap=0.0 num_splits=1 pack_gqa "
    "deterministic=False score_mod score_mod_bwd mask_mod"
)
FA4_BACKWARD = "gather_bwd_recompute_p=False gather_bwd_token_chunk"
RAGGED = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
CACHE = "rotary_cos rotary_sin cache_seqlens cache_batch_idx cache_leftpad"
SIGNATURES = {  # the required arguments, and after a bar the others. Their default is None unless shown
    fa2.flash_attn_func: f"q k v | {FA2_TAIL}",
    fa2.flash_attn_kvpacked_func: f"q kv | {FA2_TAIL}",
    fa2.flash_attn_qkvpacked_func: f"qkv | {FA2_TAIL}",
    fa2.flash_attn_varlen_func: f"q k v {RAGGED} | {FA2_TAIL} block_table",
    fa2.flash_attn_varlen_kvpacked_func: f"q kv {RAGGED} | {FA2_TAIL}",
    fa2.flash_attn_varlen_qkvpacked_func: f"qkv cu_seqlens max_seqlen | {FA2_TAIL}",
    fa2.flash_attn_with_kvcache: f"q k_cache v_cache | k v {CACHE} block_table softmax_scale causal=False "
    "window_size=(-1,-1) softcap=0.0 rotary_interleaved=True alibi_slopes num_splits=0 return_softmax_lse=False",
    fa3.flash_attn_func: f"q k v | {FA3_TAIL}",
    fa3.flash_attn_qkvpacked_func: f"qkv | softmax_scale causal=False {FA3_DESCALES} {FA3_MASK} deterministic=False "
    "num_heads_q sm_margin=0 return_attn_probs=False",
    fa3.flash_attn_varlen_func: f"q k v {RAGGED} | seqused_q seqused_k {FA3_TAIL}",
    fa3.flash_attn_with_kvcache: f"q k_cache v_cache | k v qv {CACHE} page_table cu_seqlens_q cu_seqlens_k_new "
    f"max_seqlen_q rotary_seqlens {FA3_DESCALES} softmax_scale causal=False {FA3_MASK} rotary_interleaved=True "
    "scheduler_metadata num_splits=0 pack_gqa sm_margin=0 return_softmax_lse=False",
    fa3.flash_attn_combine: "out_partial lse_partial | out out_dtype",
    fa4.flash_attn_func: f"q k v | qv gather_kv_indices {FA4_MIDDLE} aux_tensors aux_scalars block_sparse_tensors "
    f"block_sparse_tensors_bwd return_lse=False {FA4_BACKWARD}",
    fa4.flash_attn_varlen_func: f"q k v | qv {RAGGED} min_seqlen_k seqused_q seqused_k gather_kv_indices page_table "
    f"{FA4_MIDDLE} block_sparse_tensors aux_tensors aux_scalars return_lse=False scheduler_metadata "
    f"seqlen_k_per_split disable_scheduler_metadata=False {FA4_BACKWARD}",
    fa4.flash_attn_combine: "out_partial lse_partial | out out_dtype cu_seqlens seqused virtual_batch_idx "
    "return_lse=True",
    sglang.merge_state_triton: "prefix_output prefix_lse suffix_output suffix_lse | output output_lse",
}


@pytest.mark.parametrize("function", SIGNATURES, ids=phrase_id)
def test_argument_order_and_defaults(function):
    parameters = inspect.signature(function).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty]
    others = [p.name if p.default is None else f"{p.name}={p.default}" for p in parameters if p.default is not p.empty]
    assert [*required, "|", *(other.replace(" ", "") for other in others)] == SIGNATURES[function].split()


def test_fa2_dense(backend):
    q, k, v = dense(2, 5, 21).values()
    out, lse, probabilities = fa2.flash_attn_func(q, k, v, *FA2_OPTIONS)
    assert_both_close((out, lse), reference.attention(q, k, v, **NATIVE))
    assert probabilities.shape == (0,)


def test_fa2_packed_and_on_blocks(backend):
    case = packed([5, 0, 3], [21, 4, 0])
    assert_both_close(
        fa2.flash_attn_varlen_func(*case.values(), 5, 21, *FA2_OPTIONS), reference.attention(**case, **NATIVE)
    )
    q, cu_seqlens_q, k, v, table, _ = (case := paged([3, 1], [32, 20])).values()
    result = fa2.flash_attn_varlen_func(q, k, v, cu_seqlens_q, boundaries([32, 20]), 3, 32, *FA2_OPTIONS, table)
    assert_both_close(result, reference.paged_attention(**case, **NATIVE))


def test_fa2_stacked():
    qkv, cu_seqlens = randn(2, 12, 3, KV_HEADS, DIM), boundaries([12, 12])
    expected = reference.attention(*qkv.unbind(2), **NATIVE)
    assert_both_close(fa2.flash_attn_qkvpacked_func(qkv, *FA2_OPTIONS), expected)
    assert_both_close(fa2.flash_attn_kvpacked_func(qkv[:, :, 0], qkv[:, :, 1:], *FA2_OPTIONS), expected)
    qkv, expected = qkv.flatten(0, 1), (expected[0].flatten(0, 1), expected[1].transpose(0, 1).flatten(1))
    assert_both_close(fa2.flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, 12, *FA2_OPTIONS), expected)
    ragged = cu_seqlens, cu_seqlens, 12, 12
    assert_both_close(fa2.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], *ragged, *FA2_OPTIONS), expected)


@pytest.mark.parametrize("function", [fa2.flash_attn_func, fa3.flash_attn_func])
@pytest.mark.parametrize(
    ("window_size", "window"), [((-1, -1), None), ((-1, 1), (None, 1)), (torch.tensor([2, -1]), (2, None))]
)
def test_a_negative_side_is_open_before_version_4(function, window_size, window):
    case = dense(1, 6, 9)
    assert_close(function(**case, window_size=window_size), reference.attention(**case, window=window))


FA3_OPTIONS = {"softmax_scale": 0.2, "causal": True, "window_size": (9, -1), "softcap": 4.0, "attention_chunk": 16}


def test_fa3_packed_and_shortened(backend):
    case = packed([20, 0, 7], [33, 4, 2]) | {"seqused_q": ints([18, 0, 7]), "seqused_k": ints([30, 4, 2])}
    result = fa3.flash_attn_varlen_func(**case, max_seqlen_q=20, max_seqlen_k=33, **FA3_OPTIONS, return_attn_probs=True)
    assert len(result) == 2
    assert_both_close(result, reference.attention(**case, **NATIVE, chunk=16))


def test_fa3_dense_and_stacked():
    q, k, v = dense(2, 20, 20).values()
    options, expected = FA3_OPTIONS | {"return_attn_probs": True}, reference.attention(q, k, v, **NATIVE, chunk=16)
    assert_both_close(fa3.flash_attn_func(q, k, v, **options), expected)
    assert_both_close(fa3.flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), num_heads_q=HEADS, **options), expected)
    qkv = randn(2, 3, 3, KV_HEADS, DIM).to(E4M3)
    out = fa3.flash_attn_qkvpacked_func(qkv, v_descale=(v_scale := descales("v")["v_descale"]))
    assert_close(out, reference.attention(*qkv.unbind(2), v_scale=v_scale))


def test_fa4_packed_and_paged(backend):
    options = {"softmax_scale": 0.2, "causal": True, "window_size": (9, None), "softcap": 4.0, "return_lse": True}
    options["learnable_sink"] = sinks = randn(HEADS)
    case = packed([20, 0, 7], [33, 4, 2]) | {"seqused_q": ints([18, 0, 7]), "seqused_k": ints([30, 4, 2])}
    assert_both_close(fa4.flash_attn_varlen_func(**case, **options), reference.attention(**case, **NATIVE, sinks=sinks))
    q, k, v, table, lengths = (case := decode([32, 20])).values()
    result = fa4.flash_attn_varlen_func(q, k, v, page_table=table, seqused_k=lengths, **options)
    assert_both_close(result, reference.paged_attention(**case, **NATIVE, sinks=sinks))


def test_qv_puts_heads_last_in_the_lse_of_version_4():
    case = packed([3, 2], [9, 4]) | {"qv": randn(5, HEADS, DIM)}
    out, lse = reference.attention(**case, return_lse=True)
    assert_both_close(
        fa3.flash_attn_varlen_func(**case, max_seqlen_q=3, max_seqlen_k=9, return_attn_probs=True), (out, lse)
    )
    assert_both_close(sglang.flash_attn_varlen_func(**case, return_softmax_lse=True), (out, lse))
    assert_both_close(sglang.flash_attn_varlen_func(**case, return_softmax_lse=True, ver=4), (out, lse.T))
    result = fa4.flash_attn_varlen_func(**case, return_lse=True)
    assert_both_close(result, (out, lse.T))
    assert result[1].is_contiguous()


def test_qv_follows_a_rank_five_q():
    case = dense(2, 3, 7) | {"qv": randn(2, 3, HEADS, DIM)}
    out = fa3.flash_attn_func(**case | {name: case[name].unflatten(2, (KV_HEADS, -1)) for name in ("q", "qv")})
    assert_close(out.flatten(2, 3), reference.attention(**case))


@pytest.mark.parametrize("backend", ["torch"], indirect=True)
def test_fa4_on_a_latent_cache_with_no_rotary_part(backend):
    qv, v = randn(2, 3, HEADS, 512), randn(2, 7, 1, 512)
    out, lse = reference.attention(qv, v, v, return_lse=True)
    for arguments in ((None, None, v, qv), (qv, v, v), (torch.randn_like(qv), v, v, qv)):
        assert_both_close(fa4.flash_attn_func(*arguments, return_lse=True), (out, lse.mT))


@pytest.mark.parametrize("names", ["", "q", "kv", "qkv"])
def test_fp8_with_descales(backend, names):
    case, factors = packed([3, 2], [9, 4]), descales(names)
    case |= {name: case[name].to(E4M3) for name in "qkv"}
    q = descaled(case["q"], factors.get("q_descale"), case["cu_seqlens_q"])
    scales = {"k_scale": factors.get("k_descale"), "v_scale": factors.get("v_descale")}
    expected = reference.attention(**case | {"q": q}, **scales, return_lse=True)
    result = fa3.flash_attn_varlen_func(*case.values(), 3, 9, **factors, return_attn_probs=True)
    assert result[0].dtype == torch.bfloat16
    assert_both_close(result, expected)
    assert_both_close(sglang.flash_attn_varlen_func(**case, **factors, return_softmax_lse=True), expected)


def test_fp8_decode_as_sglang_calls_it(backend):
    case = paged([1, 1], [40, 17])
    case |= {name: case[name].to(E4M3) for name in ("q", "k_cache", "v_cache")}
    k_scale, v_scale = 0.5 + randn(2, dtype=torch.float32).abs()
    factors = {"k_descale": k_scale.expand(2, KV_HEADS), "v_descale": v_scale.expand(2, KV_HEADS)}
    out = randn(2, HEADS, DIM)
    assert sglang.flash_attn_with_kvcache(**case, **factors, out=out) is out
    assert_close(out, reference.paged_attention(**case, k_scale=k_scale, v_scale=v_scale))


def test_scheduler_metadata_can_be_passed_back():
    case = decode([32, 20])
    expected = reference.paged_attention(**case)
    metadata = fa3.get_scheduler_metadata(2, 1, 32, HEADS, KV_HEADS, DIM, case["cache_seqlens"], page_size=16)
    assert (metadata.shape, metadata.dtype, metadata.device) == ((1,), torch.int32, case["q"].device)
    assert_close(fa3.flash_attn_with_kvcache(**case, scheduler_metadata=metadata), expected)
    q, k, v, table, lengths = case.values()
    metadata = fa4.get_scheduler_metadata(1, 32, HEADS, KV_HEADS, DIM, 1, seqused_k=lengths)
    out, _ = fa4.flash_attn_varlen_func(q, k, v, page_table=table, seqused_k=lengths, scheduler_metadata=metadata)
    assert_close(out, expected)


@pytest.mark.parametrize(
    ("function", "asked", "passed"),
    [
        *[(f, 1, None) for f in (fa3.flash_attn_func, fa4.flash_attn_func, fa4.flash_attn_varlen_func)],
        (fa3.flash_attn_func, 3, 3),
        *[(library.flash_attn_with_kvcache, n, n or None) for library in (fa2, fa3, sglang) for n in (0, 1)],
    ],
)
def test_plait_chooses_the_splits_at_each_default(function, asked, passed):
    module = "kvcache" if "kvcache" in function.__name__ else "varlen"
    with mock.patch(f"plait.compat._flash.{module}.attention") as attention:
        function(*dense(1, 1, 4).values(), num_splits=asked)
    assert attention.call_args.kwargs["num_splits"] == passed


def valid_arguments(function):
    q, k, v = (x[0] if "varlen" in function.__name__ else x for x in randn(3, 1, 4, KV_HEADS, DIM))
    known = {"q": q, "k": k, "v": v, "kv": torch.stack([k, v], -3), "qkv": torch.stack([q, k, v], -3)}
    known |= dict.fromkeys(["cu_seqlens", "cu_seqlens_q", "cu_seqlens_k"], ints([0, 4]))
    known |= dict.fromkeys(["max_seqlen", "max_seqlen_q", "max_seqlen_k"], 4)
    return {name: known[name] for name in inspect.signature(function).parameters if name in known}


FA2_FUNCTIONS = [getattr(fa2, name) for name in fa2.__all__ if "kvcache" not in name]
FA4_LACKS = ["gather_kv_indices", "score_mod", "mask_mod", "aux_tensors", "aux_scalars", "block_sparse_tensors"]


@pytest.mark.parametrize(
    ("function", "name"),
    [
        *[(function, name) for function in FA2_FUNCTIONS for name in ("dropout_p", "alibi_slopes")],
        *[(fa3.flash_attn_func, f"{name}_descale") for name in "qkv"],  # beside 16-bit inputs
        *[(fa4.flash_attn_varlen_func, name) for name in FA4_LACKS],
    ],
    ids=phrase_id,
)
def test_missing_options_are_refused_by_name(function, name):
    value = 0.1 if name == "dropout_p" else randn(2)
    raises(NotImplementedError, f": {name} is not supported", function, valid_arguments(function) | {name: value})


X = randn(1, 4, KV_HEADS, DIM)
FP8 = dict.fromkeys("qkv", X.to(E4M3))
BLOCKS = {"k": X, "v": X, "block_table": ints([[0]])}


@pytest.mark.parametrize(
    ("function", "kind", "phrase", "changes"),
    [
        (fa2.flash_attn_func, RuntimeError, "k has dtype float16", {"k": X.half()}),
        (fa2.flash_attn_func, RuntimeError, "window is window_size here", {"window_size": (1.5, 0)}),
        (fa2.flash_attn_kvpacked_func, RuntimeError, "kv must be [batch, tokens, 2, heads, dim]", {"kv": X}),
        (fa2.flash_attn_varlen_qkvpacked_func, RuntimeError, "qkv must be [tokens, 3, heads, dim]", {"qkv": X}),
        (fa2.flash_attn_varlen_func, RuntimeError, "cu_seqlens_k must be a tensor", BLOCKS | {"cu_seqlens_k": None}),
        (fa2.flash_attn_varlen_func, RuntimeError, "cu_seqlens_k.diff()", BLOCKS | {"cu_seqlens_k": ints([0, 1, 2])}),
        (fa3.flash_attn_func, RuntimeError, "q has dtype float8_e4m3fn", {"q": FP8["q"]}),
        (fa3.flash_attn_func, RuntimeError, "k_scale is k_descale here", FP8 | {"k_descale": randn(1, KV_HEADS)}),
        (fa3.flash_attn_func, NotImplementedError, "q_descale is not", FP8 | {"qv": FP8["q"], "q_descale": randn(1)}),
        (fa3.flash_attn_qkvpacked_func, AssertionError, "num_heads_q is None", {"qkv": X}),
        (fa3.flash_attn_qkvpacked_func, AssertionError, "num_heads_q is 1", {"qkv": X, "num_heads_q": 1}),
        (fa3.flash_attn_qkvpacked_func, AssertionError, "qkv must be [batch, tokens, 3", {"qkv": X[None]}),
        (fa4.flash_attn_varlen_func, AssertionError, "not supported with cu_seqlens_k", {"page_table": ints([[0]])}),
        (fa4.flash_attn_func, AssertionError, "q must be a tensor", {"q": None, "k": None}),
    ],
    ids=phrase_id,
)
def test_checks(function, kind, phrase, changes):
    raises(kind, phrase, function, valid_arguments(function) | changes)
