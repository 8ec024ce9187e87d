"""`flash_attn_with_kvcache` of FlashAttention 2 and 3, and SGLang's, which share one implementation."""

import pytest
import torch

from plait import reference
from plait.compat import flash_attn2, flash_attn3, sglang
from plait.core.op import record_choices
from tests.compat.cases import changed, phrase_id, raises
from tests.compat.flash_cases import E4M3, check_kvcache, descales, rotary_step, rotary_tables
from tests.softmax.cases import DIM, HEADS, KV_HEADS, cache, dense, packed
from tests.support import assert_close, boundaries, ints, randn

FA2, FA3, SGLANG = (library.flash_attn_with_kvcache for library in (flash_attn2, flash_attn3, sglang))


def with_block_table(case):
    return {"block_table" if name == "page_table" else name: x for name, x in case.items()}


def unpaged_step(rows):
    _, k_cache, v_cache = dense(rows, 1, 24).values()
    return dense(2, 3, 3) | {"k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": ints([9, 21])} | rotary_tables()


def packed_step():
    q, k, v, cu_seqlens_q, cu_seqlens_k = packed([2, 4], [1, 5]).values()
    tokens = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k_new": cu_seqlens_k}
    return tokens | cache([15, 14], room=5) | rotary_tables()


@pytest.mark.parametrize("interleaved", [False, True])
def test_fa2_rotates_and_appends_to_blocks(backend, interleaved):
    with record_choices() as choices:
        result = check_kvcache(
            FA2, with_block_table(rotary_step()) | {"causal": True, "rotary_interleaved": interleaved}
        )
    assert len(result) == 2
    assert [choice.op for choice in choices] == ["rotary", "append_kv", "attention"]


@pytest.mark.parametrize(
    "mask", [{}, {"causal": True}, {"window_size": (5, -1)}, {"window_size": (-1, 0)}, {"attention_chunk": 32}], ids=str
)
def test_queries_advance_only_under_a_mask(mask):
    assert check_kvcache(FA3, rotary_step() | mask)[2:] == (None, None)


def test_positions_count_the_left_padding(backend):
    check_kvcache(
        FA2, unpaged_step(3) | {"cache_batch_idx": ints([2, 0]), "cache_leftpad": ints([4, 0]), "causal": True}
    )


@pytest.mark.parametrize("function", [FA3, SGLANG])
def test_packed_tokens_at_positions_of_their_own(backend, function):
    check_kvcache(function, packed_step() | {"rotary_seqlens": ints([30, 0]), "causal": True})


def test_rotary_seqlens_without_tables_turns_nothing():
    case = {name: x for name, x in rotary_step().items() if name not in rotary_tables()}
    check_kvcache(FA3, case | {"rotary_seqlens": ints([30, 0])})


def test_cache_batch_idx_picks_rows_of_a_page_table():
    case = rotary_step([4, 1, 15]) | {"cache_batch_idx": ints([2, 0]), "cache_seqlens": ints([15, 4])}
    check_kvcache(FA3, case)


@pytest.mark.parametrize("paged", [False, True])
@pytest.mark.parametrize("row", [-1, 2])
def test_a_row_out_of_range_gives_nan_and_writes_nothing(unchecked_kernels, paged, row):
    case = (rotary_step() if paged else unpaged_step(2)) | {"causal": True}
    other = {name: x[1:] for name, x in case.items() if name in ("q", "k", "v", "cache_seqlens")}
    other |= {"k_cache": case["k_cache"].clone(), "v_cache": case["v_cache"].clone(), "cache_batch_idx": ints([1])}
    expected, *_ = check_kvcache(FA3, case | other)
    out = FA3(**case, cache_batch_idx=ints([row, 1]))
    assert out[0].isnan().all()
    assert_close(out[1:], expected)
    assert all(torch.equal(case[name].nan_to_num(), other[name].nan_to_num()) for name in ("k_cache", "v_cache"))


def test_fa2_takes_the_first_rows_of_a_larger_cache():
    case = unpaged_step(3)
    check_kvcache(FA2, case | {"k_cache": case["k_cache"][:2], "v_cache": case["v_cache"][:2]})
    appended = case["k_cache"].clone()
    case["k_cache"][0, 9:12] = 0
    FA2(**case)
    assert torch.equal(case["k_cache"], appended)
    q, k, v = case["q"], case["k_cache"], case["v_cache"]
    assert_close(FA2(q, k, v, cache_seqlens=7), reference.attention(q, k[:2, :7], v[:2, :7]))


def test_an_int_counts_the_keys_of_every_request():
    case = unpaged_step(2) | {"cache_seqlens": ints([9, 9])}
    out = FA2(**case | {"k_cache": case["k_cache"].clone(), "v_cache": case["v_cache"].clone(), "cache_seqlens": 9})
    assert torch.equal(out, check_kvcache(FA2, case)[0])


@pytest.mark.parametrize("function", [FA3, SGLANG])
def test_latent_step_rotates_q_and_not_qv(backend, function):
    check_kvcache(function, rotary_step() | {"qv": randn(2, 3, HEADS, DIM), "causal": True})


@pytest.mark.parametrize("step", [rotary_step, packed_step])
@pytest.mark.parametrize("rotates", [False, True])
@pytest.mark.parametrize("quantised", ["", "qkv"])
def test_fp8_cache(backend, step, rotates, quantised):
    """16-bit tokens are divided by their descales, and FP8 ones already are."""
    case = {name: x for name, x in step().items() if rotates or name not in rotary_tables()}
    case |= {name: case[name].to(E4M3) for name in [*quantised, "k_cache", "v_cache"]}
    out, *_ = check_kvcache(FA3, case | descales("qkv") | {"causal": True})
    assert out.dtype == torch.bfloat16


FP8_CACHE = dict.fromkeys(["k_cache", "v_cache"], lambda x: x.to(E4M3))
NO_TABLES = {"rotary_cos": None, "rotary_sin": None}


@pytest.mark.parametrize(
    ("phrase", "changes"),
    [
        ("only one of rotary_cos and rotary_sin", {"rotary_sin": None}),
        ("need new k and v", {"k": None, "v": None}),
        ("appending needs k, v and cache_seqlens", {"cache_seqlens": None}),
        ("cos is rotary_cos here", {"rotary_cos": randn(40, DIM), "rotary_sin": randn(40, DIM)}),
        ("sin is rotary_sin here", {"rotary_sin": randn(39, 16)}),
        ("starts is rotary_seqlens here", {"rotary_seqlens": ints([0])}),
        ("positions 39 to 41, but cos and sin have 40 rows", {"rotary_seqlens": ints([0, 39]), "causal": True}),
        ("k has shape", {"k": randn(6, KV_HEADS, DIM)}),
        ("k must be a tensor", {"k": 1}),
        ("v has shape", {"v": randn(2, 2, KV_HEADS, DIM)}),
        ("cache_seqlens has shape", {"cache_seqlens": ints([1, 2, 3])}),
        ("cu_seqlens_k_new describes 1 requests", {"cu_seqlens_k_new": ints([0, 6])}),
        ("4 rows, but there are 2 requests", {"page_table": None, "k_cache": lambda x: x[:4]}),
        ("page_table is page_table[cache_batch_idx] here", {"cache_batch_idx": ints([0, 2])}),
        ("which has none", {"cache_batch_idx": ints([0, 0]), "page_table": lambda x: x[:0]}),
        ("includes the new keys", {"cache_seqlens": ints([46, 4])}),
        # These are found by the attention, but must stop the append that comes before it.
        ("qv has shape", {"qv": randn(2, 3, HEADS, 8)}),
        ("q_descale has shape", FP8_CACHE | {"q_descale": torch.ones(3, KV_HEADS)}),
        (
            "v_scale is v_descale here",
            FP8_CACHE | NO_TABLES | dict.fromkeys("kv", lambda x: x.to(E4M3)) | {"v_descale": 1.0},
        ),
        ("first_key is cache_leftpad here", {"cache_leftpad": ints([0, 8])}),
        ("cu_seqlens_q[2] is 7", NO_TABLES | {"q": randn(6, HEADS, DIM), "cu_seqlens_q": boundaries([3, 4])}),
        ("page_table[0, 0] is -1", {"cache_seqlens": ints([16, 4]), "page_table": ints([[-1, 0], [1, 2]])}),
    ],
    ids=phrase_id,
)
def test_a_bad_call_appends_nothing(phrase, changes, monkeypatch):
    monkeypatch.setenv("PLAIT_CHECK", "1")
    arguments = changed(rotary_step(), changes)
    before = arguments["k_cache"].view(torch.uint8).clone()
    raises(RuntimeError, phrase, FA3, arguments)
    assert torch.equal(arguments["k_cache"].view(torch.uint8), before)


def test_fa2_uses_its_own_names():
    case = with_block_table(rotary_step())
    raises(RuntimeError, "page_table is block_table here", FA2, case | {"block_table": ints([0, 1])})
    raises(NotImplementedError, "alibi_slopes is not supported", FA2, case | {"alibi_slopes": randn(HEADS)})
