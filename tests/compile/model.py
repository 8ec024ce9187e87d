"""A step that calls every public function and nothing else, and the ways in which a host holds its memory."""

from typing import NamedTuple

import torch
from torch import Tensor

import plait
from tests.support import ON_HOPPER, boundaries, ints, randn

DIM, HIDDEN = (128, 2048) if ON_HOPPER else (16, 48)
HEADS, SLOTS, RECORDS, DRAFTS, PAGE_SIZE, ROWS, READS = 2, 14, 4, 3, 16, 6, 5
CHANNELS, PAGES, MOST_TOKENS = 3 * HEADS * DIM, 2 * SLOTS, 100


class Layer(NamedTuple):
    state: Tensor
    conv_state: Tensor
    ring: plait.ReplayRing
    k_cache: Tensor
    v_cache: Tensor
    bank: Tensor


def batch(requests, tokens):
    """For all layers. The first request has the tokens that the others, with two each, leave."""
    lengths = [tokens - 2 * (requests - 1)] + [2] * (requests - 1)
    per_token = {"tokens": (tokens,), "step": (requests,), "drafts": (requests, DRAFTS)}
    x = {name: randn(*axes, HEADS, DIM) for name, axes in per_token.items()}
    x |= {f"{name}_gates": randn(*axes, HEADS) for name, axes in per_token.items()}
    return x | {
        "qkv": randn(tokens, CHANNELS),
        "cu_seqlens": boundaries(lengths),
        "slots": ints(torch.randperm(SLOTS)[:requests].tolist()),
        "last": ints([request % DRAFTS for request in range(requests)]),
        "parents": ints([[-1, 0, 0]] * requests),
        "page_table": ints(torch.randperm(PAGES)[: 2 * requests].view(-1, 2).tolist()),
        "past": ints([1] * requests),
        "lengths": ints([1 + length for length in lengths]),
        "parts": randn(2, tokens, HEADS, DIM),
        "lses": randn(2, HEADS, tokens, dtype=torch.float32),
        "prefix": randn(tokens, HIDDEN),
        "conv_weight": randn(CHANNELS, 4),
        "norm_weight": randn(DIM),
        "score_weights": randn(READS, HIDDEN) / 8,
    }


def _delta(function, x, name, state, **options):
    rows, gates = x[name], x[f"{name}_gates"]
    return function(rows, rows, rows, gates, gates, state, gate=plait.Gate(None), beta_gate="sigmoid", **options)


def _kept(x, layer):
    return {"slots": x["slots"], "ring": layer.ring, "conv": plait.Conv(x["conv_weight"], layer.conv_state)}


def short_step(x, layers):
    """Writes each kind of memory once in each layer, and then reads the cache and moves the shared cursor."""
    outs = []
    for layer in layers:
        outs.append(_delta(plait.delta_decode, x, "step", layer.state, **_kept(x, layer)))
        cache, bounds = (layer.k_cache, layer.v_cache, x["page_table"]), x["cu_seqlens"]
        plait.append_kv(x["tokens"], x["parts"][1], *cache, x["past"], cu_seqlens=bounds)
        bank = layer.bank[: len(x["prefix"])]
        outs.append(plait.attn_residual(x["prefix"], bank, x["score_weights"][0], nvb=2, write_prefix=True))
    outs.append(plait.paged_attention(x["tokens"], *cache, x["lengths"], cu_seqlens_q=bounds, causal=True))
    plait.replay_advance(layers[0].ring, x["slots"])
    return outs


def whole_step(x, layers):
    outs, (layer,), slots, bounds = short_step(x, layers), layers, x["slots"], x["cu_seqlens"]
    out, drafts = _delta(plait.delta_verify, x, "drafts", layer.state, parents=x["parents"], **_kept(x, layer))
    plait.delta_commit(layer.state, drafts, x["last"], slots=slots, ring=layer.ring, conv_state=layer.conv_state)
    plait.replay_advance(layer.ring, slots, drafts=drafts, last=x["last"])
    plait.replay_flush(layer.state, layer.ring, slots)
    plait.replay_reset(layer.ring, slots)
    outs += out, plait.causal_conv(x["qkv"], x["conv_weight"], None, layer.conv_state, cu_seqlens=bounds, slots=slots)
    out = _delta(plait.delta_prefill, x, "tokens", layer.state, cu_seqlens=bounds, slots=slots)
    outs.append(plait.gated_norm(out, x["tokens"], x["norm_weight"], out=out))
    outs.append(plait.attention(x["tokens"], *x["parts"], cu_seqlens_q=bounds, cu_seqlens_k=bounds, causal=True))
    outs += plait.merge_attention(x["parts"], x["lses"])
    bank = layer.bank[: len(x["prefix"])]
    reader = plait.ResidualBank(bank, x["score_weights"], writes=[READS - 1], nvb=ROWS - 1)
    return outs + [reader.read(x["prefix"]) for _ in range(READS)]


def _floats(*shape):
    return randn(*shape, dtype=torch.float32) / 8


def _cursor():
    return ints([slot % RECORDS for slot in range(SLOTS)])


def stacked(layers):
    """An axis of layers in front of all but the cursor, and after it one for d and k, or k and v."""
    return {
        "state": _floats(layers, SLOTS, HEADS, DIM, DIM),
        "conv_state": randn(layers, SLOTS, CHANNELS, 3),
        "records": _floats(layers, 2, SLOTS, HEADS, RECORDS, DIM),
        "decays": -_floats(layers, SLOTS, HEADS, RECORDS).abs(),
        "cursor": _cursor(),
        "cache": randn(layers, 2, PAGES, PAGE_SIZE, HEADS, DIM),
        "bank": randn(layers, MOST_TOKENS, ROWS, HIDDEN),
    }


def unstacked(state, conv_state, records, decays, cursor, cache, bank):
    return [
        Layer(state[at], conv_state[at], plait.ReplayRing(*records[at], decays[at], cursor), *cache[at], bank[at])
        for at in range(state.shape[0])
    ]


def separate():
    """One layer, with an allocation for each tensor."""
    ((state, conv_state, (d, k, g, cursor, *_), k_cache, v_cache, bank),) = unstacked(**stacked(1))
    tensors = {"state": state, "conv_state": conv_state, "d": d, "k": k, "g": g, "cursor": cursor, "bank": bank}
    return {name: x.clone() for name, x in (tensors | {"k_cache": k_cache, "v_cache": v_cache}).items()}


def gathered(state, conv_state, d, k, g, cursor, k_cache, v_cache, bank):
    return [Layer(state, conv_state, plait.ReplayRing(d, k, g, cursor), k_cache, v_cache, bank)]


def interleaved():
    """One layer whose k and v lie side by side in each row of its cache, as a latent one's do."""
    tensors = {name: x for name, x in separate().items() if not name.endswith("_cache")}
    return tensors | {"cache": randn(PAGES, PAGE_SIZE, HEADS, 2 * DIM)}


def halved(cache, state, **tensors):
    """Its state is [key_dim, value_dim] too."""
    k_cache, v_cache = cache.chunk(2, -1)
    return gathered(state.mT, k_cache=k_cache, v_cache=v_cache, **tensors)
