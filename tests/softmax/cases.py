"""Inputs for the softmax tests, and the comparison with the reference.

Most tests keep to one head layout and to `every_option`, since each new combination compiles a kernel on a GPU.
"""

import math

import torch

import plait
from plait import reference
from tests.support import DEVICE, assert_close, boundaries, ints, randn

HEADS, KV_HEADS, DIM = 4, 2, 64
E4M3 = torch.float8_e4m3fn


def every_option(heads=HEADS, left=70):
    return {"causal": True, "window": (left, None), "scale": 0.2, "softcap": 4.0, "sinks": randn(heads) + 2}


def dense(batch, q_tokens, kv_tokens):
    k, v = randn(2, batch, kv_tokens, KV_HEADS, DIM)
    return {"q": randn(batch, q_tokens, HEADS, DIM), "k": k, "v": v}


def packed(q_lengths, k_lengths, heads=HEADS, kv_heads=KV_HEADS, dim=DIM, value_dim=None, dtype=torch.bfloat16):
    return {
        "q": randn(sum(q_lengths), heads, dim, dtype=dtype),
        "k": randn(sum(k_lengths), kv_heads, dim, dtype=dtype),
        "v": randn(sum(k_lengths), kv_heads, value_dim or dim, dtype=dtype),
        "cu_seqlens_q": boundaries(q_lengths),
        "cu_seqlens_k": boundaries(k_lengths),
    }


def cache(lengths, page_size=16, kv_heads=KV_HEADS, dim=DIM, value_dim=None, room=0):
    """Shuffled pages for `room` more keys than each length. Unused rows hold NaN, and unused table entries -1."""
    counts = [math.ceil((length + room) / page_size) for length in lengths]
    pages = sum(counts) + 2
    # Page 0 and the last page stay NaN, so clamping or wrapping a -1 shows.
    owned = (torch.randperm(pages - 2) + 1).split(counts)
    table = torch.full((len(lengths), max(counts) + 1), -1, dtype=torch.int32)
    unused = torch.ones(pages, page_size, 1, 1, dtype=torch.bool)
    for row, length in enumerate(lengths):
        table[row, : counts[row]] = owned[row]
        keys = torch.arange(length)
        unused[table[row, keys // page_size], keys % page_size] = False
    unused = unused.to(DEVICE)
    return {
        "k_cache": randn(pages, page_size, kv_heads, dim).masked_fill(unused, math.nan),
        "v_cache": randn(pages, page_size, kv_heads, value_dim or dim).masked_fill(unused, math.nan),
        "page_table": table.to(DEVICE),
        "cache_seqlens": ints(lengths),
    }


def paged(q_lengths, k_lengths, heads=HEADS, dim=DIM, **layout):
    queries = {"q": randn(sum(q_lengths), heads, dim), "cu_seqlens_q": boundaries(q_lengths)}
    return queries | cache(k_lengths, dim=dim, **layout)


def decode(k_lengths, heads=HEADS, dim=DIM, **layout):
    return {"q": randn(len(k_lengths), 1, heads, dim)} | cache(k_lengths, dim=dim, **layout)


def appended(new_lengths, old_lengths, **layout):
    k, v = randn(2, sum(new_lengths), KV_HEADS, DIM)
    return {"k": k, "v": v, "cu_seqlens": boundaries(new_lengths)} | cache(old_lengths, room=max(new_lengths), **layout)


def scales(*shape):
    return (torch.rand(shape) + 0.5).to(DEVICE)


def in_fp8(case, scale_shape=(KV_HEADS,)):
    """The case with its stored keys and values in e4m3, where NaN stays NaN. A shape of None gives no scales."""
    stored = {name: case[name].to(E4M3) for name in (("k_cache", "v_cache") if "k_cache" in case else ("k", "v"))}
    return case | stored | {name: scales(*scale_shape) for name in ("k_scale", "v_scale") if scale_shape is not None}


def with_qv(case):
    values = case["v_cache" if "v_cache" in case else "v"]
    return case | {"qv": randn(*case["q"].shape[:-1], values.shape[-1], dtype=case["q"].dtype)}


def latent(q_lengths, k_lengths, heads=12, page_size=64):
    """Kimi's absorbed attention: q and qv are columns of one tensor, and so are the two caches."""
    case = paged(q_lengths, k_lengths, heads, dim=576, value_dim=1, kv_heads=1, page_size=page_size)
    (qv, q), (v_cache, k_cache) = (case[name].split([512, 64], -1) for name in ("q", "k_cache"))
    return case | {"q": q, "qv": qv, "k_cache": k_cache, "v_cache": v_cache}


def run(arguments, library=plait, **more):
    function = library.paged_attention if "page_table" in arguments else library.attention
    return function(**arguments, **more, return_lse=True)


def assert_matches(result, expected):
    (out, lse), (expected_out, expected_lse) = result, expected
    assert lse.dtype == torch.float32
    assert_close(out, expected_out)
    assert_close(lse, expected_lse, 1e-4 if out.dtype == torch.float32 else 1e-3)
    assert not out[(expected_out == 0).all(-1)].any()


def check(arguments, **native_only):
    """Runs `attention` or `paged_attention`, as the arguments suit, and compares it with the reference."""
    result = run(arguments, **native_only)
    assert result[0].dtype == arguments["q"].dtype
    assert_matches(result, run(arguments, reference))
    return result
