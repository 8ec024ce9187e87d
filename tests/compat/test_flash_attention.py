"""SGLang's two FlashAttention functions, and the rank and window rules that FlashAttention 4 shares with them."""

import pytest
import torch

from plait import reference
from plait.compat.flash_attn4 import flash_attn_func
from plait.compat.sglang import flash_attn_varlen_func, flash_attn_with_kvcache
from plait.core.op import record_choices
from tests.compat.cases import changed, phrase_id, raises
from tests.compat.flash_cases import assert_both_close
from tests.softmax.cases import DIM, HEADS, KV_HEADS, cache, dense, every_option, packed, paged
from tests.support import assert_close, boundaries, ints, randn


def options_in_both_spellings(sinks="sinks"):
    native = every_option(left=9)
    theirs = {"causal": True, "window_size": (9, 0), "softmax_scale": native["scale"], "softcap": native["softcap"]}
    return theirs | {sinks: native["sinks"]}, native


def grouped(x):
    """The rank-5 form of a dense or packed tensor."""
    x = x.unflatten(-2, (KV_HEADS, -1))
    return x if x.dim() == 5 else x[None]


@pytest.mark.parametrize("ver", [3, 4])
def test_varlen_with_every_option(backend, ver):
    case = packed([20, 0, 7, 3], [33, 4, 2, 0]) | {"seqused_q": ints([18, 0, 7, 3]), "seqused_k": ints([30, 4, 2, 0])}
    theirs, native = options_in_both_spellings()
    out = torch.empty_like(case["q"])
    result = flash_attn_varlen_func(**case, **theirs, attention_chunk=16, return_softmax_lse=True, out=out, ver=ver)
    assert result[0] is out
    assert_both_close(result, reference.attention(**case, **native, chunk=16, return_lse=True))


def test_varlen_defaults_and_rows_without_keys(backend):
    case = packed([5, 2], [9, 0])
    assert_close(flash_attn_varlen_func(*case.values(), 5, 9), reference.attention(**case))
    out, lse = flash_attn_varlen_func(**case, return_softmax_lse=True)
    assert not out[5:].any()
    assert (lse[:, 5:] == -torch.inf).all()


@pytest.mark.parametrize("lengths_given", [True, False])
def test_varlen_on_a_page_table(backend, lengths_given):
    q, cu_seqlens_q, k, v, table, lengths = paged([3, 1], [32, 20] if lengths_given else [32, 32]).values()
    theirs, native = options_in_both_spellings()
    theirs |= {"page_table": table[:, :2], "seqused_k": lengths if lengths_given else None}
    out = flash_attn_varlen_func(q, k, v, cu_seqlens_q, None, **theirs)
    assert_close(out, reference.paged_attention(q, k, v, table, lengths, cu_seqlens_q=cu_seqlens_q, **native))


@pytest.mark.parametrize(
    ("ver", "window_size", "causal", "window"),
    [
        (3, (-1, 0), False, (None, 0)),
        (3, (2, -1), False, (2, None)),
        (3, (-1, -1), True, (None, 0)),
        (4, (-1, -1), False, None),
        (4, (-1, 0), True, (None, 0)),
        (4, (None, 1), False, (None, 1)),
        (4, (2, -1), False, (2, -1)),
    ],
)
def test_sglang_windows(ver, window_size, causal, window):
    case = packed([6], [9])
    out = flash_attn_varlen_func(**case, causal=causal, window_size=window_size, ver=ver)
    assert_close(out, reference.attention(**case, window=window))


@pytest.mark.parametrize("ver", [3, 4])
def test_kvcache_as_sglang_calls_it(backend, ver):
    case = paged([18, 1, 1], [40, 17, 1])
    theirs, native = options_in_both_spellings()
    out = torch.empty_like(case["q"])
    theirs |= {"cu_seqlens_k_new": boundaries([40, 17, 1]), "max_seqlen_q": 18, "out": out, "ver": ver}
    with record_choices() as choices:
        result = flash_attn_with_kvcache(**case, **theirs, attention_chunk=32, return_softmax_lse=True)
    assert len(choices) == 1
    assert result[0] is out
    assert_both_close(result, reference.paged_attention(**case, **native, chunk=32, return_lse=True))


@pytest.mark.parametrize("is_packed", [False, True])
def test_kvcache_appends_to_pages(backend, is_packed):
    stored, new = [15, 0], [3, 1] if is_packed else [3, 3]
    pages = cache(stored, room=3)
    q, k, v, cu_seqlens, _ = packed(new, new).values()
    if not is_packed:
        (q, k, v), cu_seqlens = (x.unflatten(0, (2, 3)) for x in (q, k, v)), None
    expected_pages = {name: x.clone() for name, x in pages.items()}
    out = flash_attn_with_kvcache(
        q, k=k, v=v, **pages, cu_seqlens_q=cu_seqlens, cu_seqlens_k_new=cu_seqlens, causal=True
    )
    reference.append_kv(k, v, **expected_pages, cu_seqlens=cu_seqlens)
    assert all(torch.equal(pages[name].nan_to_num(), expected_pages[name].nan_to_num()) for name in pages)
    expected_pages["cache_seqlens"] += ints(new)
    assert_close(out, reference.paged_attention(q, **expected_pages, cu_seqlens_q=cu_seqlens, causal=True))


@pytest.mark.parametrize("rows", [None, [2, 0]])
@pytest.mark.parametrize("appends", [False, True])
def test_kvcache_on_unpaged_rows_with_left_padding(backend, rows, appends):
    q, k, v = dense(2, 2, 2).values()
    _, k_cache, v_cache = dense(3 if rows else 2, 1, 16).values()
    stored, leftpad, picked = [9, 5], ints([3, 0]), rows or [0, 1]
    keys, values = k_cache[picked], v_cache[picked]
    arguments = {"cache_seqlens": ints(stored), "cache_leftpad": leftpad, "cache_batch_idx": rows and ints(rows)}
    if appends:
        arguments |= {"k": k, "v": v}
        for row, start in enumerate(stored):
            keys[row, start : start + 2], values[row, start : start + 2] = k[row], v[row]
    out = flash_attn_with_kvcache(q, k_cache, v_cache, **arguments, causal=True)
    used = ints(stored) + 2 * appends
    assert_close(out, reference.attention(q, keys, values, seqused_k=used, first_key=leftpad, causal=True))
    assert torch.equal(k_cache[picked], keys)
    assert torch.equal(v_cache[picked], values)


@pytest.mark.parametrize("length", [None, 7])
@pytest.mark.parametrize("rows", [None, [1, 0]])
def test_kvcache_lengths_may_be_an_int_or_absent(length, rows):
    q, k, v = dense(2, 1, 16).values()
    out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length, cache_batch_idx=rows and ints(rows))
    assert_close(out, reference.attention(q, k[rows or [0, 1], :length], v[rows or [0, 1], :length]))


def test_fa4_with_every_option(backend):
    case = dense(2, 5, 21)
    theirs, native = options_in_both_spellings("learnable_sink")
    result = flash_attn_func(**case, **theirs, num_splits=2, return_lse=True)
    assert_both_close(result, reference.attention(**case, **native, return_lse=True))


@pytest.mark.parametrize(
    ("window_size", "window"),
    [((None, None), None), ((-1, -1), None), ((-1, 0), (-1, 0)), ((3, -1), (3, -1)), ((-2, None), (-2, None))],
)
def test_fa4_reads_one_negative_side_as_a_bound(backend, window_size, window):
    case = dense(1, 6, 9)
    out, lse = flash_attn_func(**case, window_size=window_size)
    assert lse is None
    assert_close(out, reference.attention(**case, window=window))


RANK_FIVE = pytest.mark.parametrize("names", ["q", "kv", "qkv"])


@RANK_FIVE
@pytest.mark.parametrize("dim", [DIM, 256])
def test_varlen_takes_rank_five(backend, names, dim):
    case = packed([3, 4], [6, 2], dim=dim)
    expected, expected_lse = reference.attention(**case, return_lse=True)
    result = flash_attn_varlen_func(**changed(case, dict.fromkeys(names, grouped)), return_softmax_lse=True)
    assert_both_close(result, (grouped(expected) if "q" in names else expected, expected_lse))


@RANK_FIVE
def test_fa4_takes_rank_five(backend, names):
    case = dense(2, 3, 7)
    expected = reference.attention(**case)
    out, _ = flash_attn_func(**changed(case, dict.fromkeys(names, grouped)))
    assert_close(out, grouped(expected) if "q" in names else expected)


def test_q_and_k_are_judged_apart_and_a_rank_five_out_is_written():
    q, (_, k, v), cu_seqlens_q = randn(5, HEADS, DIM), dense(2, 1, 7).values(), boundaries([2, 3])
    out = grouped(torch.zeros_like(q))
    assert flash_attn_varlen_func(grouped(q), grouped(k), grouped(v), cu_seqlens_q, None, out=out) is out
    assert_close(out, grouped(reference.attention(q, k, v, cu_seqlens_q=cu_seqlens_q)))


@pytest.mark.parametrize("dim", [DIM, 256])
@pytest.mark.parametrize("name", ["q", "k"])
def test_other_ranks_are_refused_at_every_head_size(name, dim):
    case = packed([3], [3], dim=dim)
    batched = {name: case[name][None] for name in "qkv"}
    phrase = f"hd{dim} forward varlen expects {name} rank 3 or 5, got rank 4: pass {name}.flatten(0, 1)"
    raises(RuntimeError, phrase, flash_attn_varlen_func, case | {name: batched[name]})
    phrase = f"non-varlen expects {name} rank 4 or 5, got rank 3: pass {name}[None]"
    raises(RuntimeError, phrase, flash_attn_func, batched | {name: case[name]})
    raises(RuntimeError, phrase, flash_attn_varlen_func, case | {f"cu_seqlens_{name}": None})


def valid_arguments(function):
    if function is flash_attn_func:
        return dense(2, 3, 7)
    if function is flash_attn_varlen_func:
        return packed([2, 2], [2, 2])
    return dense(2, 2, 2) | cache([5, 3], room=2)


VARLEN, KVCACHE, FA4 = flash_attn_varlen_func, flash_attn_with_kvcache, flash_attn_func
NO_APPEND = {"k": None, "v": None}
TABLE = {"page_table": ints([[0], [1]])}
CROSSED_OUT = randn(1, 4, 2, KV_HEADS, DIM).transpose(2, 3)
OUT = randn(2, 2, HEADS, DIM)


@pytest.mark.parametrize(
    ("function", "kind", "phrase", "changes"),
    [
        (VARLEN, RuntimeError, "Unknown flash attention version 2", {"ver": 2}),
        (VARLEN, RuntimeError, "expects k rank 4, got rank 3", TABLE | {"cu_seqlens_k": None}),
        (VARLEN, RuntimeError, "expects k rank 4, got rank 5", TABLE | {"cu_seqlens_k": None, "k": grouped}),
        (VARLEN, RuntimeError, "[1, tokens, kv_heads, group, dim]", {"q": randn(2, 2, KV_HEADS, 2, DIM)}),
        (VARLEN, RuntimeError, "[1, tokens, kv_heads, 1, dim]", {"k": randn(1, 4, 1, KV_HEADS, DIM)}),
        (VARLEN, RuntimeError, "1 KV heads on axis 2, but k has 2", {"q": randn(1, 4, 1, HEADS, DIM)}),
        (VARLEN, RuntimeError, "dense in q's order", {"q": grouped, "out": CROSSED_OUT}),
        (VARLEN, ValueError, "page_table is not supported with cu_seqlens_k", TABLE),
        (VARLEN, AssertionError, "page_table is not supported with cu_seqlens_k", TABLE | {"ver": 4}),
        (VARLEN, ValueError, "window_size is 5", {"window_size": 5}),
        (VARLEN, ValueError, "chunk is attention_chunk here", {"attention_chunk": -1}),
        (KVCACHE, RuntimeError, "Unknown flash attention version 5", {"ver": 5}),
        (KVCACHE, NotImplementedError, "k is not supported", {"ver": 4}),
        (KVCACHE, NotImplementedError, "cache_leftpad", NO_APPEND | {"ver": 4, "cache_leftpad": ints([0, 0])}),
        (KVCACHE, NotImplementedError, "only ver=3", NO_APPEND | {"ver": 4, "cache_batch_idx": ints([0, 1])}),
        (KVCACHE, NotImplementedError, "rotary_cos", NO_APPEND | {"ver": 4, "rotary_cos": randn(16, 8)}),
        (KVCACHE, NotImplementedError, "rotary_seqlens", NO_APPEND | {"ver": 4, "rotary_seqlens": ints([0, 1])}),
        (KVCACHE, ValueError, "appending needs k, v and cache_seqlens", {"v": None}),
        (KVCACHE, ValueError, "appending needs k, v and cache_seqlens", {"cache_seqlens": None}),
        (KVCACHE, ValueError, "4 rows, but there are 2 requests", {"page_table": None}),
        # These are found by the attention, but must stop the append that comes before it.
        (KVCACHE, ValueError, "3 heads", {"q": randn(2, 2, 3, DIM)}),
        (KVCACHE, ValueError, "sinks has shape", {"sinks": randn(3)}),
        (KVCACHE, ValueError, "softcap", {"softcap": -1.0}),
        (KVCACHE, ValueError, "out has shape", {"out": randn(2, 2, HEADS, 8)}),
        (KVCACHE, ValueError, "out is written, but is an expanded", {"out": randn(DIM).expand(2, 2, HEADS, DIM)}),
        (KVCACHE, ValueError, "out is written, but overlaps q", {"q": OUT, "out": OUT}),
        (KVCACHE, ValueError, "out is written, but overlaps sinks", {"sinks": OUT.flatten()[:HEADS], "out": OUT}),
        (KVCACHE, ValueError, "cache_leftpad has shape", {"cache_leftpad": ints([0])}),
        (FA4, AssertionError, "k has dtype float16", {"k": torch.Tensor.half}),
        (FA4, AssertionError, "3 heads", {"q": randn(2, 3, 3, DIM)}),
        (FA4, AssertionError, "sinks is learnable_sink here", {"learnable_sink": randn(3)}),
        *[(f, NotImplementedError, "FP8", {"q": lambda q: q.to(torch.float8_e5m2)}) for f in (VARLEN, KVCACHE, FA4)],
    ],
    ids=phrase_id,
)
def test_checks(function, kind, phrase, changes):
    raises(kind, phrase, function, changed(valid_arguments(function), changes))


SGLANG_LACKS = "only_qv q_descale k_descale v_descale score_mod mask_mod aux_tensors sfq sfk sfv rel_bias"
LACKS = {
    VARLEN: SGLANG_LACKS,
    KVCACHE: SGLANG_LACKS,
    FA4: "gather_kv_indices score_mod mask_mod aux_tensors aux_scalars block_sparse_tensors",
}


@pytest.mark.parametrize(("function", "name"), [(f, name) for f, names in LACKS.items() for name in names.split()])
def test_missing_options_are_refused_by_name(function, name):
    """Descales are among them here, since the inputs are not FP8."""
    value = True if name == "only_qv" else randn(2)
    raises(NotImplementedError, f": {name} is not supported", function, valid_arguments(function) | {name: value})
