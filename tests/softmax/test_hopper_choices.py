"""Which Hopper kernel takes a request. This needs only shapes."""

import pytest
import torch

import plait
from plait.softmax.hopper.choices import choose_kernels, why_not


def call_of(monkeypatch, tokens, requests, heads, kv_heads, dim, value_dim, latent=False):
    """A packed batch, on a page table with room for a million keys."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    calls, cache = [], (empty(64, 16, kv_heads, dim), empty(64, 16, kv_heads, value_dim))
    table, lengths, bounds = (
        empty(*shape, dtype=torch.int32) for shape in ((requests, 65536), (requests,), (requests + 1,))
    )
    monkeypatch.setattr("plait.softmax.ops._ATTENTION", calls.append)
    qv = empty(tokens, heads, value_dim) if latent else None
    plait.paged_attention(empty(tokens, heads, dim), *cache, table, lengths, cu_seqlens_q=bounds, qv=qv)
    return calls[0]


@pytest.mark.parametrize(("tokens", "requests"), [(1, 1), (256, 256), (8193, 256), (65537, 512)])
def test_in_batch_invariant_mode_a_decode_is_narrow_in_any_batch(monkeypatch, tokens, requests):
    with plait.batch_invariant():
        assert choose_kernels(call_of(monkeypatch, tokens, requests, 64, 8, 128, 128))[1] >= 1


def test_latent_attention_is_refused_only_where_steps_could_overflow(monkeypatch):
    assert why_not(call_of(monkeypatch, 8192, 256, 128, 1, 64, 512, latent=True)) is None
    assert "32 bits" in why_not(call_of(monkeypatch, 32768, 256, 128, 1, 64, 512, latent=True))
