from functools import partial
from unittest import mock

import pytest
import torch
from sglang.kernels.ops.attention import triton_gdn_fused_proj
from sglang.srt.layers.attention.linear import gdn_backend, kda_backend
from sglang.srt.layers.attention.linear.kda_prefill_graph import KDAPrefillGraphMetadata, build_track_rows
from sglang.srt.layers.attention.mamba import causal_conv1d

from tests.hosts.sglang.comparing import assert_same, in_graph, on_plait, on_sglang
from tests.hosts.sglang.host import DTYPE
from tests.hosts.sglang.layers import Layer
from tests.support import DEVICE, boundaries, ints, randn

OPS = "causal_conv", "delta_prefill"
# The prefix cache takes the first request's state from inside it, and the third's from its end.
BATCH = {"lengths": [70, 3, 64], "slots": [4, 1, 3], "tracked": [2, None, 5]}


def assert_matches_sglang(model, ops, batch, **layer):
    ours, theirs = Layer(model, **layer), Layer(model, **layer)
    out, expected = on_plait(ours.prefill(**batch), *ops), on_sglang(theirs.prefill(**batch))
    assert_same({"out": out, **ours.pools()}, {"out": expected, **theirs.pools()})
    slots = range(len(ours.cache.temporal))  # one by one, so that a slot of the prefix cache cannot hide in the pool
    assert_same(*({slot: layer.cache.temporal[slot] for slot in slots} for layer in (ours, theirs)))


@pytest.mark.parametrize("model", ["qwen", "k3"])
def test_a_prefill_fills_the_prefix_cache(model):
    assert_matches_sglang(model, OPS, BATCH)


@pytest.mark.parametrize("model", ["qwen", "kimi"])
def test_a_prefill_without_a_prefix_cache(model):
    assert_matches_sglang(model, OPS, {"lengths": [9, 5], "slots": [4, 1]})


def test_sglangs_kernel_fills_the_snapshot_that_qwen_was_promised():
    assert_matches_sglang("qwen", ["causal_conv"], BATCH, dim=64)


def test_qwen_writes_into_the_layers_output():
    output = torch.empty(1, 14, Layer("qwen").heads, 128, dtype=DTYPE, device=DEVICE)
    out = on_plait(Layer("qwen").prefill([9, 5], [4, 1], linear_attn_output=output), *OPS)
    assert out.data_ptr() == output.data_ptr()
    assert torch.equal(output, on_plait(Layer("qwen").prefill([9, 5], [4, 1]), *OPS))


@pytest.mark.parametrize("model", ["qwen", "k3"])
def test_the_prefix_cache_costs_no_state_for_each_chunk(model):
    layer = Layer(model)
    with mock.patch.object(layer.backend, "_track_mamba_state_extend") as track:
        on_plait(layer.prefill(**BATCH), *OPS)
    (_, h, *_), keywords = track.call_args
    assert h is None
    assert keywords["h_track_buf"] is not None


def test_k3_prefills_inside_a_graph(monkeypatch):
    """Against SGLang's eager prefill. The graph has room for more tokens and requests than there are."""
    if DEVICE == "cpu":
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda x: x)
    ours, theirs, lengths = Layer("k3"), Layer("k3"), [70, 3]
    tables = KDAPrefillGraphMetadata.allocate(
        num_tokens=80, max_seqs_cap=4, track=True, cache_index_dtype=torch.int32, device=DEVICE
    )
    rows = build_track_rows(
        track_mask=[True, False],
        track_seq_lens=[70, 67],
        extend_seq_lens=lengths,
        extend_prefix_lens=[0, 64],
        state_chunk_size=64,
        cache_chunk_size=64,
        conv_len=3,
        dst=ints([2, 0], torch.int64),
    )
    tables.fill(extend_seq_lens=lengths, cache_indices=ints([4, 1]), extend_prefix_lens=ints([0, 64]), track_rows=rows)
    ours.backend.prefill_graph_metadata = tables
    mixed_qkv, a, b = ours.inputs(80)
    ours.inputs = lambda tokens: (mixed_qkv, a.flatten(2), b)
    theirs.inputs = lambda tokens: (mixed_qkv[:73], a[:, :73], b[:, :73])
    out = on_plait(in_graph(ours.prefill(lengths, [4, 1]), tables.cache_indices), *OPS)
    expected = on_sglang(theirs.prefill(lengths, [4, 1], [2, None]))
    assert_same({"out": out[:, :73], **ours.pools()}, {"out": expected, **theirs.pools()})


@pytest.mark.skipif(DEVICE == "cuda", reason="it would compile a variant of each side's kernels that no server uses")
def test_qwens_kernel_class_keeps_its_contract_with_other_callers():
    """One that offers no snapshot gets h, and one with a keyword of another version gets SGLang's kernel."""
    layer = Layer("qwen")
    q, k, v = (layer.randn(1, 70, heads, 128) for heads in (layer.key_heads, layer.key_heads, layer.heads))
    g, beta = layer.randn(2, 1, 70, layer.heads, dtype=torch.float32).sigmoid()
    batch = {"ssm_states": layer.cache.temporal, "cache_indices": ints([4]), "query_start_loc": boundaries([70])}
    extend = partial(layer.backend.kernel_dispatcher.extend, q, k, v, -g / 16, beta, inplace_update=False, **batch)
    (out, _, h), (expected, _, their_h) = on_plait(extend, "delta_prefill"), on_plait(partial(extend, novelty=True))
    assert_same({"out": out, "h": h, **layer.pools()}, {"out": expected, "h": their_h, **Layer("qwen").pools()})


def test_qwens_cuda_convolution_ends_in_the_hook(monkeypatch):
    monkeypatch.setattr(causal_conv1d, "_HAS_CONV1D_KERNEL", True)
    x, weight, pool = randn(5, 256, dtype=DTYPE), randn(256, 4, dtype=DTYPE), randn(2, 256, 3, dtype=DTYPE)
    batch = {"query_start_loc": boundaries([5]), "cache_indices": ints([1]), "has_initial_state": ints([1]).bool()}
    on_plait(lambda: causal_conv1d.causal_conv1d_fn(x.T, weight, conv_states=pool, seq_lens_cpu=[5], **batch), OPS[0])


def test_qwens_q_k_and_v_are_not_copied():
    mixed_qkv = randn(3, 4 * 128, dtype=DTYPE)

    def split():
        return triton_gdn_fused_proj.fused_qkv_split_gdn_prefill(mixed_qkv, 1, 1, 2, 128, 128, 128)

    for ours, theirs in zip(split(), on_sglang(split), strict=True):
        assert torch.equal(ours, theirs)
        assert ours.untyped_storage().data_ptr() == mixed_qkv.data_ptr() != theirs.untyped_storage().data_ptr()


@pytest.mark.parametrize(("module", "rule"), [(gdn_backend, "gdn"), (kda_backend, "kda")], ids=["qwen", "kimi"])
def test_flashinfer_does_not_become_the_default(module, rule):
    default = getattr(module, f"flashinfer_{rule}_prefill_default")
    assert default(None) is None
    with pytest.raises((AttributeError, ValueError)):  # SGLang's own looks at the server
        on_sglang(lambda: default(None))
