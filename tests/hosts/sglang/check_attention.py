"""The calls of SGLang's `fa3` backend, by the names that it has bound. FlashAttention 3 itself is not installed."""

from unittest import mock

import pytest
import torch
from sglang.kernels.ops.attention import flash_attention
from sglang.srt.layers.attention import flashattention_backend as backend
from sglang.srt.layers.attention.merge_state import merge_state, merge_state_triton

from plait import reference
from tests.hosts.sglang.caches import paged
from tests.hosts.sglang.comparing import assert_same, in_graph, on_plait, on_sglang
from tests.hosts.sglang.host import DTYPE, forced
from tests.support import DEVICE, assert_close, boundaries, ints, randn


@pytest.fixture
def fa3():
    with mock.patch.object(flash_attention, "fa3_flash_attn_with_kvcache") as original:
        yield original


@pytest.mark.parametrize(
    ("queries", "latent"),
    [([1, 1, 1], False), ([256, 7, 1], False), ([1, 1, 1], True)],
    ids=["decode", "prefill", "latent"],
)
def test_attention_on_the_cache(queries, latent):
    call = paged(queries, [300, 41, 1], latent=latent)
    out = on_plait(in_graph(lambda: backend.flash_attn_with_kvcache(**call)), "attention")
    tensors = (call[name] for name in ("q", "k_cache", "v_cache", "page_table", "cache_seqlens"))
    options = {"cu_seqlens_q": call["cu_seqlens_q"], "qv": call["qv"], "causal": True, "scale": 0.05}
    assert_close(out, reference.paged_attention(*tensors, **options))


def test_kimis_prefill_over_a_chunked_prefix():
    """The new tokens, then a chunk of the prefix, and the merge that SGLang's MLA calls."""
    q, k, v = randn(256, 2, 192, dtype=DTYPE), randn(300, 2, 192, dtype=DTYPE), randn(300, 2, 128, dtype=DTYPE)
    queries, parts = boundaries([256]), []

    def attend(keys, causal):
        count, out = len(k[keys]), v.new_empty(256, 2, 128)
        ragged = queries, boundaries([count]), 256, count
        result, lse, *_ = backend.flash_attn_varlen_func(
            q, k[keys], v[keys], *ragged, causal=causal, return_softmax_lse=True, out=out, ver=3
        )
        assert result is out
        parts.extend([out, lse.T.contiguous()])

    on_plait(lambda: (attend(slice(44, None), True), attend(slice(44), False)), "attention", "attention")
    expected = reference.attention(q, k, v, cu_seqlens_q=queries, cu_seqlens_k=boundaries([300]), causal=True)
    for merge in (merge_state, backend.merge_state_v2_wrapper):
        with forced():
            assert_close(on_plait(lambda merge=merge: merge(*parts), "merge_attention")[0], expected)


def test_the_merge_matches_sglangs_with_an_empty_part():
    parts = [x for _ in range(2) for x in (randn(3, 2, 128, dtype=DTYPE), randn(3, 2, dtype=torch.float32))]
    parts[0][1], parts[1][1] = 0, -torch.inf  # as plait's attention gives it

    def merge():
        return dict(zip(("out", "lse"), merge_state_triton(*parts), strict=True))

    with forced():
        assert_same(on_plait(merge, "merge_attention"), on_sglang(merge))


def fp8(call):
    return call | {name: call[name].to(torch.float8_e4m3fn) for name in ("q", "k_cache", "v_cache")}


LEFT = {
    "fp8": lambda: fp8(paged([1], [9])),
    "head size": lambda: paged([1], [9], dim=96),
    "middling queries": lambda: paged([8], [9]),
    "latent prefill": lambda: paged([256], [300], latent=True),
    "refused option": lambda: paged([1], [9]) | {"only_qv": True},
    "bad input": lambda: paged([1], [9]) | {"cache_seqlens": ints([9, 9])},
    "append": lambda: paged([1], [9]) | dict.fromkeys("kv", randn(1, 1, 256, dtype=DTYPE)),
}


@pytest.mark.parametrize("kind", LEFT)
def test_other_calls_reach_flash_attention_untouched(kind, fa3):
    call = LEFT[kind]()
    before = call["k_cache"].float()
    assert on_plait(lambda: backend.flash_attn_with_kvcache(**call)) is fa3.return_value
    assert fa3.call_args.args[0] is call["q"]
    assert torch.equal(call["k_cache"].float(), before)


@pytest.mark.skipif(DEVICE == "cuda", reason="only a choice is tested, and its kernel would take long to compile")
@pytest.mark.parametrize("kind", ["fp8", "head size", "middling queries", "latent prefill"])
def test_force_takes_the_untimed_ones(kind):
    with forced():
        on_plait(lambda: backend.flash_attn_with_kvcache(**LEFT[kind]()), "attention")
