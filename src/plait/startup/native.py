"""The calls of an engine that uses plait's own API, in the forms that docs/warmup.md lists."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import plait
from plait.startup.model import Attention, Linear, Model, Residuals
from plait.startup.rehearsal import CONTEXTS, PREFILLS, REQUESTS, TOKENS, Serving, decodes, floats, indices

_PAGE_SIZE = 16
_PAGES = 2


class _LinearLayer:
    def __init__(self, shape: Linear, serving: Serving, slots: int) -> None:
        self.shape, self.empty = shape, partial(torch.empty, dtype=serving.dtype)
        heads, channels, records = shape.value_heads, sum(shape.widths), serving.ring
        self.state = torch.empty(slots, heads, shape.value_dim, shape.key_dim, dtype=serving.state_dtype)
        self.conv_weight = self.empty(channels, shape.conv_width)
        self.conv = plait.Conv(self.conv_weight, self.empty(slots, channels, shape.conv_width - 1))
        gate = plait.Gate(floats(heads), floats(shape.gate_shape), shape.lower_bound)
        self.gates: dict[str, Any] = {"gate": gate, "beta_gate": shape.beta_gate}
        self.ring = None
        if records:
            key_dtype = torch.float32 if serving.state_dtype == torch.float32 else torch.float16
            d = self.state.new_empty(slots, heads, records, shape.value_dim)
            k = torch.empty(slots, shape.key_heads, records, shape.key_dim, dtype=key_dtype)
            self.ring = plait.ReplayRing(d, k, floats(slots, heads, records, *shape.gate_shape[1:]), indices(slots))

    def _operands(self, qkv: Tensor) -> tuple[Any, ...]:
        shape, rows = self.shape, qkv.shape[:-1]
        q, k, v = qkv.split(shape.widths, -1)
        q, k, v = (
            x.unflatten(-1, (-1, dim)) for x, dim in ((q, shape.key_dim), (k, shape.key_dim), (v, shape.value_dim))
        )
        return q, k, v, self.empty(*rows, *shape.gate_shape), self.empty(*rows, shape.value_heads), self.state

    def _norm(self, *rows: int) -> plait.Norm:
        z = self.empty(*rows, self.shape.value_heads, self.shape.value_dim)
        return plait.Norm(z, self.empty(self.shape.value_dim), activation=self.shape.norm_activation)

    def _step(self, function: Callable[..., Any], *rows: int, **options: Any) -> Any:
        operands = self._operands(self.empty(*rows, sum(self.shape.widths)))
        return function(
            *operands, slots=indices(rows[0]), conv=self.conv, norm=self._norm(*rows), **self.gates, **options
        )

    def prefill(self, tokens: int, requests: int) -> None:
        has_state = torch.empty(requests, dtype=torch.bool)
        batch: dict[str, Any] = {
            "cu_seqlens": indices(requests + 1),
            "slots": indices(requests),
            "has_state": has_state,
        }
        x, norm = self.empty(tokens, sum(self.shape.widths)), self._norm(tokens)
        qkv = plait.causal_conv(x, self.conv_weight, None, self.conv.state, **batch)
        out = plait.delta_prefill(*self._operands(qkv), **self.gates | batch)
        plait.gated_norm(out, norm.z, norm.weight, activation=norm.activation)

    def decode(self, requests: int) -> None:
        self._step(plait.delta_decode, requests, ring=self.ring)
        if self.ring:
            plait.replay_advance(self.ring, indices(requests))
            plait.replay_flush(self.state, self.ring, indices(requests))
            plait.replay_reset(self.ring, indices(requests))

    def speculate(self, requests: int, count: int) -> None:
        slots, last = indices(requests), indices(requests)
        for parents in (None, indices(requests, count)):
            _, drafts = self._step(plait.delta_verify, requests, count, parents=parents, ring=self.ring)
            plait.delta_commit(self.state, drafts, last, slots=slots, ring=self.ring, conv_state=self.conv.state)
            if self.ring:
                plait.replay_advance(self.ring, slots, drafts=drafts, last=last)


def _linear(shape: Linear, serving: Serving) -> None:
    for tokens, requests in PREFILLS:
        _LinearLayer(shape, serving, requests).prefill(tokens, requests)
    for requests, slots in decodes(shape, serving.state_dtype):
        layer = _LinearLayer(shape, serving, slots)
        layer.decode(requests)
        if serving.drafts:
            layer.speculate(requests, serving.drafts)
        del layer  # before the next one is allocated


def _paged_steps(shape: Attention, serving: Serving, rows: tuple[int, ...], requests: int) -> None:
    """`rows` is the leading axes of q: one if the requests are packed."""
    empty, page_size = partial(torch.empty, dtype=serving.dtype), serving.page_size or _PAGE_SIZE

    def keys_and_values(*axes: int, heads: int, dtype: torch.dtype = serving.dtype) -> tuple[Tensor, Tensor]:
        if shape.latent:
            v, k = torch.empty(*axes, heads, sum(shape.latent), dtype=dtype).split(list(shape.latent), -1)
            return k, v
        return torch.empty(*axes, heads, shape.dim, dtype=dtype), torch.empty(
            *axes, heads, shape.value_dim, dtype=dtype
        )

    kv_heads = 1 if shape.latent else shape.kv_heads
    caches = keys_and_values(_PAGES, page_size, heads=kv_heads, dtype=serving.kv_dtype)
    q, qv = keys_and_values(*rows, heads=shape.heads)
    scales: dict[str, Any] = {} if serving.kv_dtype == serving.dtype else {"k_scale": floats(()), "v_scale": floats(())}
    options: dict[str, Any] = scales | {"softcap": shape.softcap, "sinks": empty(shape.heads) if shape.sinks else None}
    cu_seqlens, lengths = indices(requests + 1) if len(rows) == 1 else None, indices(requests)
    new = keys_and_values(*rows, heads=kv_heads)
    options |= {"qv": qv if shape.latent else None, "cu_seqlens_q": cu_seqlens, "causal": True}
    for context in CONTEXTS:
        table = indices(requests, -(-context // page_size))
        plait.append_kv(*new, *caches, table, lengths, cu_seqlens=cu_seqlens, **scales)
        plait.paged_attention(q, *caches, table, lengths, **options)


def _attention(shape: Attention, serving: Serving) -> None:
    for tokens, requests in PREFILLS:
        _paged_steps(shape, serving, (tokens,), requests)
        if shape.latent:  # a new prompt is faster in the unabsorbed form
            dims = shape.dim, shape.dim, shape.value_dim
            q, k, v = (torch.empty(tokens, shape.heads, dim, dtype=serving.dtype) for dim in dims)
            bounds = indices(requests + 1)
            plait.attention(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds, causal=True)
    for requests in REQUESTS:
        for queries in {1, serving.drafts or 1}:
            _paged_steps(shape, serving, (requests, queries), requests)


def _residuals(shape: Residuals, serving: Serving, tokens: int) -> None:
    """A bank compiles for each count of rows. Its first reads share no pass, and so stand for `attn_residual`."""
    empty = partial(torch.empty, dtype=serving.dtype)
    prefix, addend, norm_weight = empty(tokens, shape.hidden), empty(tokens, shape.hidden), empty(shape.hidden)
    rows, weights = empty(tokens, len(shape.writes), shape.hidden), empty(shape.reads, shape.hidden)
    bank = plait.ResidualBank(rows, weights, writes=shape.writes)
    for read in range(shape.reads):
        restarts, last = shape.restarts(read), read == shape.reads - 1
        bank.read(prefix, norm_weight, addend=None if restarts else addend, prefix_out=None if last else prefix)
    plait.attn_residual(prefix, rows, weights[0], norm_weight, nvb=0, addend=addend)


def rehearse(model: Model, serving: Serving) -> None:
    if model.linear:
        _linear(model.linear, serving)
    if model.attention:
        _attention(model.attention, serving)
    if model.residuals:
        for tokens in TOKENS:
            _residuals(model.residuals, serving, tokens)
