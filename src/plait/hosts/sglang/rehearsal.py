"""The calls of an SGLang server with the plugin, for `plait warmup`. They take the routes, but do not import SGLang.

Tensors are laid out as SGLang's pools and unquantised models have them. The server's flags are not known here, so a
prefill goes with and without the prefix cache, and drafts as a chain and as a tree.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait.hosts.sglang import attention, conv, decode, norms, prefill, residual
from plait.hosts.sglang.router import Router
from plait.startup.model import Attention, Linear, Model, Residuals
from plait.startup.rehearsal import CONTEXTS, PREFILLS, REQUESTS, TOKENS, Serving, decodes, floats, indices

Serve = Callable[..., Any]

_PAGE_SIZE = 1
_ROWS = 2  # of a cache or buffer whose size does not matter
_FUSED_HEADS = 12  # Kimi K3 takes the fused decode only with so many


def _family(model: Model, shape: Linear) -> str:
    if shape.rule == "kda":
        return "kimi_linear" if shape.lower_bound is None else "kimi_k3"
    return "qwen3_next" if model.config.get("model_type") == "qwen3_next" else "qwen3_5"


class _LinearLayer:
    def __init__(self, serve: Serve, family: str, shape: Linear, serving: Serving, slots: int) -> None:
        self.serve, self.family, self.shape, self.serving = serve, family, shape, serving
        self.empty, self.kda = partial(torch.empty, dtype=serving.dtype), shape.rule == "kda"
        self.heads, self.channels = shape.value_heads, sum(shape.widths)
        self.state = torch.empty(slots, self.heads, shape.value_dim, shape.key_dim, dtype=serving.state_dtype)
        weights = floats if self.kda else self.empty
        self.conv_weight, self.conv_state = weights(self.channels, shape.conv_width), self._windows(slots)
        self.gate = {"A_log": floats(self.heads), "dt_bias": weights(shape.gate_shape).flatten()}

    def _windows(self, *rows: int) -> Tensor:
        history = self.shape.conv_width - 1
        return self.empty(*rows, history, self.channels).mT if self.kda else self.empty(*rows, self.channels, history)

    def _project(self, tokens: int, prefills: bool = False) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """(mixed_qkv, a, b, the norm's gate), each dense or some columns of a wider product."""
        heads, channels, values = self.heads, self.channels, self.shape.widths[2]
        x, z, b = self.empty(tokens, channels), self.empty(tokens, values), self.empty(tokens, heads)
        if self.family == "kimi_k3" or (self.family == "qwen3_5" and prefills):
            x, z = self.empty(tokens, channels + values).split([channels, values], 1)
        if self.family == "kimi_k3":
            start = self.shape.key_dim
            b = self.empty(tokens, -(-(start + heads) // 8) * 8)[:, start : start + heads]
        if self.family == "kimi_linear":
            x, b, _ = self.empty(tokens, channels + heads + 2 * self.shape.key_dim).tensor_split(
                [channels, channels + heads], 1
            )
        return x, self.empty(tokens, *self.shape.gate_shape), b, z

    def _convolved(self, tokens: int) -> dict[str, Tensor]:
        q, k, v = self.empty(1, tokens, self.channels).split(self.shape.widths, 2)
        keys = (-1, self.shape.key_dim)
        return {"q": q.unflatten(2, keys), "k": k.unflatten(2, keys), "v": v.unflatten(2, (self.heads, -1))}

    def _norm(self, z: Tensor, by_head: bool = False) -> None:
        dim, activation = self.shape.value_dim, self.shape.norm_activation
        z = z.unflatten(1, (-1, dim)) if by_head or self.kda else z.view(-1, dim)
        x, weight = self.empty(z.numel() // dim, dim), self.empty(dim)
        if self.family == "qwen3_5":
            self.serve(norms.COPYING, x=x, weight=weight, bias=None, z=z, is_rms_norm=True, activation=activation)
        else:
            self.serve(norms.IN_PLACE, x, z, weight, None, activation)

    def _ring(self, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """(values, keys, log decays)"""
        shape, slots, records = self.shape, len(self.state), self.serving.ring
        values = torch.empty(slots, self.heads, records, shape.value_dim, dtype=dtype)
        keys = torch.empty(slots, shape.key_heads, records, shape.key_dim, dtype=dtype)
        return values, keys, floats(slots, self.heads, records, *shape.gate_shape[1:])

    def prefill(self, tokens: int, requests: int) -> None:
        x, a, b, z = self._project(tokens, prefills=True)
        bounds, slots, has_state = indices(requests + 1), indices(requests), torch.empty(requests, dtype=torch.bool)
        self.serve(conv.PREFILL, x.T, self.conv_weight, None, self.conv_state, bounds, None, slots, has_state)
        call: dict[str, Any] = {"ssm_states": self.state, "cache_indices": slots, "query_start_loc": bounds}
        if self.kda:
            call |= {
                "g": a[None],
                "beta": b[None],
                "beta_is_raw": True,
                "lower_bound": self.shape.lower_bound,
                **self.gate,
            }
        else:
            call |= {"g": floats(1, tokens, self.heads), "beta": floats(1, tokens, self.heads)}
        extend = partial(self.serve, prefill.KDA if self.kda else prefill.GDN, None, **self._convolved(tokens), **call)
        tracked = floats(requests, *self.state.shape[1:])
        extend(track_state=None, track_chunk_idx=None)
        extend(track_state=tracked, track_chunk_idx=indices(requests))
        if self.kda:  # in a prefill's graph the chunks are a part of a larger table
            extend(track_state=tracked, track_chunk_idx=indices(1 + requests)[1:])
        self._norm(z, by_head=self.family == "qwen3_5")

    def decode(self, requests: int) -> None:
        (x, a, b, z), slots, serving = self._project(requests), indices(requests), self.serving
        usual_dtypes = (serving.dtype, serving.state_dtype) == (torch.bfloat16, torch.float32)
        if self.family == "kimi_k3" and self.heads == _FUSED_HEADS and usual_dtypes and not serving.ring:
            weights = [floats(self.shape.conv_width, width) for width in self.shape.widths]
            tensors = x, a.flatten(1), b, self.conv_state.mT, *weights, floats(self.channels), *self.gate.values(), z
            norm_weight = floats(self.shape.value_dim)
            self.serve(decode.FUSED, *tensors, norm_weight, self.state, slots, 1.0, 1e-5, self.shape.lower_bound)
            return
        if self.family != "qwen3_5":  # which convolves as it unpacks its projections
            self.serve(conv.UPDATE, x, self.conv_state, self.conv_weight, None, "silu", conv_state_indices=slots)
        self._step(a, b, slots)
        self._norm(z)

    def _step(self, a: Tensor, b: Tensor, slots: Tensor) -> None:
        requests, call = len(slots), dict[str, Any](self.gate, a=a.flatten(1), b=b)
        if self.family == "kimi_k3":
            call |= {"ssm_states": self.state, "cache_indices": slots, "query_start_loc": indices(requests + 1)}
            self.serve(
                decode.BOUNDED_KDA, None, **self._convolved(requests), **call, lower_bound=self.shape.lower_bound
            )
            return
        call |= {"mixed_qkv": self.empty(requests, self.channels), "scale": 1.0, "use_qk_l2norm_in_kernel": True}
        out = self.empty(requests, 1, self.heads, self.shape.value_dim)
        call |= {"initial_state": self.state, "ssm_state_indices": slots, "out": out}
        if not self.serving.ring or self.serving.drafts:  # with drafts, the ring is for them
            self.serve(decode.KDA if self.kda else decode.GDN, **call)
            return
        call |= {"a": a, "b": b.contiguous(), "dt_bias": call["dt_bias"].view(self.shape.gate_shape)}
        call |= dict(zip(("d_cache", "k_cache", "g_cache"), self._ring(self.state.dtype), strict=True))
        for flush in (None, indices(requests)):
            self.serve(decode.REPLAY, **call, write_pos=indices(requests), force_flush=flush, is_kda=self.kda)

    def verify(self, requests: int, tree: bool) -> None:
        count, slots, rows = self.serving.drafts, indices(requests), indices(requests)
        x, a, b, z = self._project(requests * count)
        windows, history = self._windows(_ROWS, count), self.shape.conv_width - 1
        if not self.kda and not tree:  # a chain's windows overlap
            windows = self.empty(_ROWS, self.channels, count + history - 1).unfold(2, history, 1).transpose(1, 2)
        names = "retrieve_next_token", "retrieve_next_sibling", "retrieve_parent_token"
        links = {name: indices(requests, count) if tree else None for name in names}
        self.serve(
            conv.UPDATE,
            *(x.view(requests, count, -1).mT, self.conv_state, self.conv_weight, None, "silu"),
            conv_state_indices=slots,
            intermediate_conv_window=windows,
            intermediate_state_indices=rows,
            **links,
        )
        self._norm(z)
        call = dict[str, Any](self.gate, a=a, b=b, softplus_beta=1.0, softplus_threshold=20.0, is_kda=self.kda)
        if not self.serving.ring:
            call["intermediate_states_buffer"] = self.state.new_empty(_ROWS, count, *self.state.shape[1:])
        elif self.kda:
            v, k, g = self._ring(self.serving.dtype)
            call |= {"cache_ring": True, "replayssm_rawv": v, "replayssm_rawk": k, "replayssm_g": g}
            call["replayssm_beta"] = floats(v.shape[:3])
        else:  # GDN's circular ring keeps SGLang's kernel
            return
        self.serve(
            decode.VERIFY,
            **self._convolved(requests * count),
            **call,
            initial_state_source=self.state,
            initial_state_indices=slots,
            cu_seqlens=indices(requests + 1),
            use_qk_l2norm_in_kernel=True,
            lower_bound=self.shape.lower_bound,
            disable_state_update=True,
            intermediate_state_indices=rows,
            retrieve_parent_token=links["retrieve_parent_token"],
        )


def _linear(serve: Serve, family: str, shape: Linear, serving: Serving) -> None:
    for tokens, requests in PREFILLS:
        _LinearLayer(serve, family, shape, serving, requests).prefill(tokens, requests)
    for requests, slots in decodes(shape, serving.state_dtype):
        layer = _LinearLayer(serve, family, shape, serving, slots)
        layer.decode(requests)
        if serving.drafts:
            layer.verify(requests, tree=False)
        if serving.drafts and not serving.ring:
            layer.verify(requests, tree=True)
        del layer  # before the next one is allocated


def _paged_steps(serve: Serve, shape: Attention, serving: Serving, tokens: int, requests: int, **options: Any) -> None:
    page_size = serving.page_size or _PAGE_SIZE
    if shape.latent:  # SGLang widens an FP8 latent cache itself
        v, k = torch.empty(_ROWS, page_size, 1, sum(shape.latent), dtype=serving.dtype).split(list(shape.latent), -1)
        options["qv"], q = torch.empty(tokens, shape.heads, sum(shape.latent), dtype=serving.dtype).split(
            list(shape.latent), -1
        )
    else:  # and rounds the queries to the cache's dtype
        empty = partial(torch.empty, dtype=serving.kv_dtype)
        k, v = (empty(_ROWS, page_size, shape.kv_heads, dim) for dim in (shape.dim, shape.value_dim))
        q = empty(tokens, shape.heads, shape.dim)
    sinks = torch.empty(shape.heads, dtype=serving.dtype) if shape.sinks else None
    options |= {"cache_seqlens": indices(requests), "cu_seqlens_q": indices(requests + 1), "sinks": sinks}
    for context in CONTEXTS:
        table = indices(requests, -(-context // page_size))
        serve(attention.CACHED, q, k, v, page_table=table, softcap=shape.softcap or 0.0, **options)


def _unabsorbed_prefills(serve: Serve, shape: Attention, serving: Serving, tokens: int, requests: int) -> None:
    """Of the new tokens alone, of those before a merge, and of a chunk of their prefix."""
    empty, bounds = partial(torch.empty, dtype=serving.dtype), indices(requests + 1)
    for keys, causal, merged in ((tokens, True, False), (tokens, True, True), (CONTEXTS[2], False, True)):
        q, k = empty(tokens, shape.heads, shape.dim), empty(keys, shape.heads, shape.dim)
        v = empty(keys, shape.heads, 2 * shape.value_dim)[..., shape.value_dim :]
        serve(attention.VARLEN, q, k, v, bounds, bounds, 1, causal=causal, return_softmax_lse=merged)


def _attention(serve: Serve, shape: Attention, serving: Serving) -> None:
    for tokens, requests in PREFILLS:
        # Whether a prefill is routed depends on its longest request, and its kernels only on its shapes.
        longest = -(-tokens // requests) if shape.latent else 1
        _paged_steps(serve, shape, serving, tokens, requests, max_seqlen_q=longest, causal=True)
        if shape.latent:
            _unabsorbed_prefills(serve, shape, serving, tokens, requests)
    for requests in REQUESTS:
        for queries in {1, serving.drafts or 1}:
            step = partial(_paged_steps, serve, shape, serving, requests * queries, requests, max_seqlen_q=queries)
            step(causal=True)
            if serving.drafts:  # a tree attends to the cache and to its ancestors apart
                step(causal=False, return_softmax_lse=True)


def _residuals(serve: Serve, shape: Residuals, serving: Serving, tokens: int) -> None:
    empty, route = partial(torch.empty, dtype=serving.dtype), replace(residual.MIX, run=residual.read)
    hidden, pending = empty(2, tokens, shape.hidden)
    bank, weights = empty(tokens, len(shape.writes), shape.hidden), (floats(shape.hidden), empty(shape.hidden))
    kinds = {(shape.restarts(read), shape.nvb(read), read in shape.writes) for read in range(shape.reads)}
    for restarts, nvb, write in sorted(kinds):
        serve(route, hidden, None if restarts else pending, bank, weights, (1e-5, 1e-5), nvb, write)


def rehearse(model: Model, serving: Serving) -> None:
    serve = Router(forced=os.environ.get("PLAIT_SGLANG") == "force").serve
    if model.linear:
        _linear(serve, _family(model, model.linear), model.linear, serving)
    if model.attention:
        _attention(serve, model.attention, serving)
    if model.residuals:
        for tokens in TOKENS:
            _residuals(serve, model.residuals, serving, tokens)
