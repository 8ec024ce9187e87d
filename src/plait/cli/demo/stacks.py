"""Random-weight stacks with the layers and head sizes of Qwen3.5 and Kimi K3, but few heads and a small hidden size.

Activations are packed, [tokens, ...]. A stack knows nothing of requests or caches: a `Mixers` does.
"""

from typing import Any, Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from plait import Gate, Norm

HIDDEN = 256
MLP_WIDTH = 256
VOCABULARY = 512
LINEAR_DIM = 128
CONV_WIDTH = 4


class Mixers(Protocol):
    """The steps that look at earlier tokens. `ops` has plait's functions, for the steps that do not."""

    ops: Any

    def delta(self, layer: "DeltaLayer", qkv: Tensor, g: Tensor, beta: Tensor, norm: Norm) -> Tensor: ...

    def attend(self, layer: "AttentionLayer", q: Tensor, k: Tensor, v: Tensor) -> Tensor: ...


class Weights:
    """Draws the same bf16 weights on every device."""

    def __init__(self, device: torch.device, hidden: int = HIDDEN) -> None:
        self._device, self._generator, self.hidden = device, torch.Generator().manual_seed(0), hidden

    def normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return (mean + std * torch.randn(shape, generator=self._generator)).to(self._device, torch.bfloat16)

    def gain(self, size: int) -> Tensor:
        return self.normal(size, mean=1.0, std=0.1)


class Projection:
    """One matrix product in the input's dtype, returned as strided views of the given sizes, as in a real engine."""

    def __init__(self, weights: Weights, inputs: int, *outputs: int) -> None:
        self._matrix, self._outputs = weights.normal(inputs, sum(outputs), std=inputs**-0.5), outputs

    def __call__(self, x: Tensor) -> tuple[Tensor, ...]:
        return (x @ self._matrix.to(x.dtype)).split(self._outputs, dim=1)


class Mlp:
    def __init__(self, weights: Weights) -> None:
        self._up = Projection(weights, weights.hidden, MLP_WIDTH, MLP_WIDTH)
        self._down = Projection(weights, MLP_WIDTH, weights.hidden)

    def __call__(self, x: Tensor) -> Tensor:
        gate, up = self._up(x)
        return self._down(F.silu(gate) * up)[0]


class DeltaLayer:
    """Convolution, delta rule, gated norm. With a `lower_bound` it is Kimi K3's KDA, and otherwise Qwen's GDN."""

    def __init__(self, weights: Weights, key_heads: int, value_heads: int, lower_bound: float | None = None) -> None:
        self.key_heads, self.value_heads = key_heads, value_heads
        self.gate_shape = (value_heads,) if lower_bound is None else (value_heads, LINEAR_DIM)
        self.channels = (2 * key_heads + value_heads) * LINEAR_DIM
        self.conv_weight = weights.normal(self.channels, CONV_WIDTH, std=0.5)
        # Slow decay, so that a stale or lost state would show many tokens later.
        dt_bias = weights.normal(*self.gate_shape, mean=-4.0).float()
        self.gate = Gate(weights.normal(value_heads, std=0.2).float(), dt_bias, lower_bound)
        self._activation: Literal["silu", "sigmoid"] = "silu" if lower_bound is None else "sigmoid"
        self._norm_weight = weights.gain(LINEAR_DIM)
        sizes = self.channels, value_heads * LINEAR_DIM, dt_bias.numel(), value_heads
        self._in = Projection(weights, weights.hidden, *sizes)
        self._out = Projection(weights, value_heads * LINEAR_DIM, weights.hidden)

    def heads(self, qkv: Tensor) -> tuple[Tensor, ...]:
        return qkv.unflatten(-1, (-1, LINEAR_DIM)).split([self.key_heads, self.key_heads, self.value_heads], dim=-2)

    def __call__(self, x: Tensor, mixers: Mixers) -> Tensor:
        qkv, z, g, beta = self._in(x)
        norm = Norm(z.unflatten(1, (-1, LINEAR_DIM)), self._norm_weight, activation=self._activation)
        return self._out(mixers.delta(self, qkv, g.unflatten(1, self.gate_shape), beta, norm).flatten(1))[0]


class AttentionLayer:
    """Causal softmax attention with a sigmoid output gate."""

    def __init__(self, weights: Weights, heads: int, kv_heads: int, key_dim: int, value_dim: int) -> None:
        self.kv_heads, self.key_dim, self.value_dim = kv_heads, key_dim, value_dim
        sizes = heads * key_dim, kv_heads * key_dim, kv_heads * value_dim, heads * value_dim
        self._in = Projection(weights, weights.hidden, *sizes)
        self._out = Projection(weights, heads * value_dim, weights.hidden)

    def __call__(self, x: Tensor, mixers: Mixers) -> Tensor:
        q, k, v, gate = self._in(x)
        q, k = q.unflatten(1, (-1, self.key_dim)), k.unflatten(1, (-1, self.key_dim))
        mixed = mixers.attend(self, q, k, v.unflatten(1, (-1, self.value_dim)))
        return self._out(mixed.flatten(1) * gate.sigmoid())[0]


class Stack:
    """Three linear layers, then a softmax one, each followed by an MLP."""

    name: str
    replay_ring = 0  # the length of the ReplaySSM ring that it decodes with, if any
    speculates = False

    def __init__(self, weights: Weights, linear: list[DeltaLayer], softmax: AttentionLayer) -> None:
        self.linear, self.softmax = linear, softmax
        self._layers = [(layer, Mlp(weights)) for layer in (linear[0], linear[1], linear[2], softmax)]
        self._embedding = weights.normal(VOCABULARY, weights.hidden)
        self._head = Projection(weights, weights.hidden, VOCABULARY)
        self.device = self._embedding.device

    def logits(self, tokens: list[int] | Tensor, mixers: Mixers, dtype: torch.dtype) -> Tensor:
        return self._head(self._run(self._embedding[tokens].to(dtype), mixers))[0]

    def _run(self, x: Tensor, mixers: Mixers) -> Tensor:
        raise NotImplementedError


class Qwen(Stack):
    name = "Qwen3.5: GDN, and GQA at head size 256"

    def __init__(self, device: torch.device) -> None:
        weights = Weights(device)
        linear = [DeltaLayer(weights, key_heads=2, value_heads=4) for _ in range(3)]
        super().__init__(weights, linear, AttentionLayer(weights, heads=4, kv_heads=1, key_dim=256, value_dim=256))

    def _run(self, x: Tensor, mixers: Mixers) -> Tensor:
        def norm(x: Tensor) -> Tensor:
            return F.rms_norm(x, x.shape[1:], eps=1e-6)

        for layer, mlp in self._layers:
            x = x + layer(norm(x), mixers)
            x = x + mlp(norm(x))
        return norm(x)


class SpeculativeQwen(Qwen):
    name = "Qwen3.5 again: trees of drafts, ReplaySSM and a prefix cache"
    replay_ring = 8
    speculates = True


class Kimi(Stack):
    name = "Kimi K3: bounded KDA with ReplaySSM, 192/128 attention, attention residuals"
    replay_ring = 4
    BLOCK = 2  # layers for each row of the residual bank

    def __init__(self, device: torch.device, hidden: int = HIDDEN) -> None:
        weights = Weights(device, hidden)
        linear = [DeltaLayer(weights, key_heads=3, value_heads=3, lower_bound=-5.0) for _ in range(3)]
        super().__init__(weights, linear, self._attention(weights))
        reads = 2 * len(self._layers) + 1
        self._reads = [(weights.normal(hidden, std=hidden**-0.5), weights.gain(hidden)) for _ in range(reads)]

    def _attention(self, weights: Weights) -> AttentionLayer:
        return AttentionLayer(weights, heads=3, kv_heads=3, key_dim=192, value_dim=128)

    def _run(self, x: Tensor, mixers: Mixers) -> Tensor:
        bank = x.new_full((len(x), len(self._layers) // self.BLOCK, x.shape[1]), torch.nan)
        reads, nvb = iter(self._reads), 0

        def read(prefix: Tensor, addend: Tensor | None, write: bool = False) -> tuple[Tensor, Tensor]:
            """The next sublayer's input, and the prefix with the last sublayer's output added."""
            total = torch.empty_like(prefix)
            options = {"nvb": nvb, "eps": 1e-5, "addend": addend, "prefix_out": total, "write_prefix": write}
            return mixers.ops.attn_residual(prefix, bank, *next(reads), **options), total

        prefix, pending = x, None
        for index, (layer, mlp) in enumerate(self._layers):
            starts_block = index % self.BLOCK == 0
            x, prefix = read(prefix, pending, write=starts_block)
            nvb += starts_block
            x, prefix = read(layer(x, mixers), None) if starts_block else read(prefix, layer(x, mixers))
            pending = mlp(x)
        return read(prefix, pending)[0]
