"""A linear-attention layer from its projections to its norm: one launch for a decode step, three ops for a prefill."""

from typing import Any

from torch import Tensor

from plait import Conv, Norm, causal_conv, delta_decode, delta_prefill, gated_norm
from plait.hosts.transformers.layers import Heads, Kind, Projections
from plait.hosts.transformers.states import advance


def _channels(heads: Heads) -> tuple[int, int, int]:
    return heads.keys * heads.key_dim, heads.keys * heads.key_dim, heads.values * heads.value_dim


def _by_head(qkv: tuple[Tensor, ...], heads: Heads, *tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = qkv[0].split_with_sizes(_channels(heads), 2) if len(qkv) == 1 else qkv
    key_shape = (*tokens, heads.keys, heads.key_dim)
    return q.reshape(key_shape), k.reshape(key_shape), v.reshape(*tokens, heads.values, heads.value_dim)


def _decode(made: Projections, heads: Heads, conv: Conv, state: Tensor, norm: Any) -> Tensor:
    q, k, v = _by_head(made.qkv, heads, made.z.shape[0])
    gating = Norm(made.z.reshape(v.shape), norm.weight, norm.variance_epsilon, norm.activation)
    g, beta = made.g.squeeze(1), made.beta.squeeze(1)
    return delta_decode(q, k, v, g, beta, state, gate=made.gate, beta_gate=made.beta_gate, conv=conv, norm=gating)


def _convolved(
    qkv: tuple[Tensor, ...], weight: Tensor, bias: Tensor | None, history: Tensor | None, **batch: Any
) -> tuple[Tensor, ...]:
    """Separate projections each take their own channels, which spares joining them."""
    results, first = [], 0
    for part in qkv:
        x = part.flatten(2)
        own, first = slice(first, first + x.shape[2]), first + x.shape[2]
        own_bias, own_history = None if bias is None else bias[own], None if history is None else history[:, own]
        results.append(causal_conv(x, weight[own], own_bias, own_history, **batch))
    return tuple(results)


def mix(kind: Kind, layer: Any, x: Tensor, entry: Any, cu_seqlens: Tensor | None) -> Tensor:
    """The layer's output for x, [batch, tokens, hidden]. `entry` is its part of the cache, or None."""
    batch, tokens, _ = x.shape
    made, heads, norm, conv = kind.project(layer, x), kind.heads(layer), getattr(layer, kind.norm), layer.conv1d
    weight = conv.weight.squeeze(1)
    history, state = (None, None) if entry is None else advance(entry, made.qkv[0], heads, weight)
    if tokens == 1 and history is not None and state is not None:
        out = _decode(made, heads, Conv(weight, history, conv.bias), state, norm)
    else:
        qkv = _convolved(made.qkv, weight, conv.bias, history, cu_seqlens=cu_seqlens)
        q, k, v = _by_head(qkv, heads, batch, tokens)
        gates: dict[str, Any] = {"gate": made.gate, "beta_gate": made.beta_gate}
        out = delta_prefill(q, k, v, made.g, made.beta, state, cu_seqlens=cu_seqlens, **gates)
        z = made.z.reshape(v.shape)
        out = gated_norm(out, z, norm.weight, eps=norm.variance_epsilon, activation=norm.activation)
    return getattr(layer, kind.output)(out.view(batch, tokens, -1))
