"""The drop-ins trace as one graph, their writes included."""

import pytest
import torch

from plait import reference
from plait.compat import fla, flash_attn2, flash_attn3, flash_attn4, sglang
from tests.compat.cases import TOLERANCE, inputs
from tests.compat.flash_cases import E4M3, check_kvcache, descales, rotary_step
from tests.delta.cases import pool
from tests.softmax.cases import cache, dense, packed
from tests.support import assert_close, boundaries, ints, randn


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("tokens", [1, 3])
def test_fla(tokens):
    (x, _), state = inputs("kda", 2, tokens), pool(2)
    o, final = compiled(fla.chunk_kda)(*x, None, state.mT, True, True)
    assert_close(o, reference.delta_prefill(*x, state))
    assert_close(final, state.mT, TOLERANCE)


def test_sglang_prefill():
    (x, _), state, slots, cu_seqlens = inputs("gdn", 1, 5), pool(3), ints([2, 0]), boundaries([2, 3])
    expected, expected_h = state.clone(), pool(2)
    o, _, h = compiled(sglang.chunk_gated_delta_rule)(*x, None, state, slots, cu_seqlens, False, True)
    assert_close(o, reference.delta_prefill(*x, expected, slots=slots, cu_seqlens=cu_seqlens, chunk_states=expected_h))
    assert_close(state, expected, TOLERANCE)
    assert_close(h[0], expected_h)


def test_sglang_packed_decode():
    ((q, k, v, a, b), options), state, slots = inputs("gdn softplus", 2), pool(3), ints([2, 0])
    mixed_qkv, out, expected = (
        torch.cat([x.flatten(1) for x in (q, k, v)], 1),
        torch.empty_like(v)[:, None],
        state.clone(),
    )
    decode = compiled(sglang.fused_recurrent_gated_delta_rule_packed_decode)
    decode(mixed_qkv, a, b, *options["gate"][:2], 0.3, state, out, slots, True)
    assert_close(out[:, 0], reference.delta_decode(q, k, v, a, b, expected, slots=slots, scale=0.3, **options))
    assert_close(state, expected)


def test_sglang_residual():
    prefix, bank, (cw, ow), out = randn(3, 200), randn(3, 4, 200), 0.1 * randn(2, 200), randn(3, 200)
    compiled(sglang.attn_res_fused_tma)(prefix, bank, cw, ow, out, 2, 1e-5, write_prefix=True)
    assert_close(out, reference.attn_residual(prefix, bank, cw, ow, nvb=2, eps=1e-5))
    assert torch.equal(bank[:, 2], prefix)


def test_flash_attention():
    case = dense(2, 2, 2)
    expected = reference.attention(**case, causal=True)
    assert_close(compiled(flash_attn4.flash_attn_func)(**case, causal=True)[0], expected)
    assert_close(compiled(sglang.flash_attn_with_kvcache)(**case, **cache([0, 0], room=2), causal=True), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_flash_attention_with_rotary_and_fp8(dynamic):
    case = rotary_step() | {"cache_batch_idx": ints([1, 0]), "cache_seqlens": ints([4, 15])} | descales("qkv")
    case |= {name: case[name].to(E4M3) for name in ("q", "k_cache", "v_cache")}
    torch.compiler.reset()
    kvcache = torch.compile(flash_attn3.flash_attn_with_kvcache, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    check_kvcache(kvcache, case | {"causal": True})


def test_flash_attention_on_stacked_and_latent_inputs():
    q, k, v = dense(2, 2, 3).values()
    out, _, _ = compiled(flash_attn2.flash_attn_kvpacked_func)(q, torch.stack([k, v], 2), return_attn_probs=True)
    assert_close(out, reference.attention(q, k, v))
    assert_close(compiled(flash_attn4.flash_attn_varlen_func)(None, None, v, q)[0], reference.attention(q, v, v))


def test_merges():
    outs, lses = randn(2, 5, 4, 64), randn(2, 5, 4, dtype=torch.float32)
    expected, _ = reference.merge_attention(outs, lses.mT)
    out, _ = compiled(flash_attn4.flash_attn_combine)(outs, lses, cu_seqlens=boundaries([2, 3]))
    assert_close(out, expected)
    assert_close(compiled(sglang.merge_state_triton)(outs[0], lses[0], outs[1], lses[1])[0], expected)


def test_packed_attention():
    case = packed([3, 4], [5, 2])
    hosts = {"cu_seqlens_q_host": [0, 3, 7], "cu_seqlens_k_host": [0, 5, 7]}
    assert_close(compiled(sglang.flash_attn_varlen_func)(**case), reference.attention(**case))
    assert_close(compiled(sglang.fused_infer_attention_varlen)(**case, **hosts), reference.attention(**case))


def test_per_value_beta():
    ((q, k, v, g, beta), _), state = inputs("kda", 2, 3), pool(2)
    expected = state.clone()
    o, _ = compiled(sglang.fused_recurrent_kda)(q, k, v, g, beta[..., None].expand(v.shape), None, state)
    assert_close(o, reference.delta_prefill(q, k, v, g, beta, expected))
    assert_close(state, expected, TOLERANCE)
