"""Which Hopper kernel takes a request. This needs only shapes."""

import pytest
import torch

import plait
from plait.softmax.hopper.choices import WIDE_ROWS, choose_passes, why_not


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


BATCHES = [(1, 1), (256, 256), (512, 256), (300, 256), (8193, 256), (65537, 512)]  # tokens, requests


def rows_for(passes, queries):
    """Fails unless exactly one pass takes a request of so many queries."""
    (rows,) = (taken.rows for taken in passes if taken.least <= queries <= taken.most)
    return rows


@pytest.mark.parametrize(("tokens", "requests"), BATCHES)
def test_in_batch_invariant_mode_a_requests_size_picks_its_kernel(monkeypatch, tokens, requests):
    with plait.batch_invariant():
        passes = choose_passes(call_of(monkeypatch, tokens, requests, 64, 8, 128, 128))
    for queries in range(min(tokens, 9) + 1):
        assert (rows_for(passes, queries) == WIDE_ROWS) == (queries > 4)


@pytest.mark.parametrize(("tokens", "requests"), BATCHES)
def test_in_batch_invariant_mode_latent_attention_is_one_pass(monkeypatch, tokens, requests):
    with plait.batch_invariant():
        passes = choose_passes(call_of(monkeypatch, tokens, requests, 12, 1, 64, 512, latent=True))
    assert len(passes) == 1
    assert max(rows_for(passes, queries) for queries in (0, 1, 2, 100)) < WIDE_ROWS


def test_latent_attention_is_refused_only_where_steps_could_overflow(monkeypatch):
    assert why_not(call_of(monkeypatch, 8192, 256, 128, 1, 64, 512, latent=True)) is None
    assert "32 bits" in why_not(call_of(monkeypatch, 32768, 256, 128, 1, 64, 512, latent=True))
