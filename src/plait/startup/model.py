"""The shapes of a model's mixers, as one tensor-parallel rank sees them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from plait.core.checks import fail


def _share(heads: int, ranks: int, kind: str) -> int:
    if heads % ranks:
        fail("warmup", f"tp is {ranks}, which does not divide the model's {heads} {kind}", "pass a tp that does")
    return heads // ranks


@dataclass(frozen=True)
class Linear:
    """The delta-rule layers."""

    layers: int
    rule: Literal["gdn", "kda"]
    key_heads: int
    value_heads: int
    key_dim: int = 128
    value_dim: int = 128
    conv_width: int = 4
    lower_bound: float | None = None
    beta_gate: Literal["sigmoid", "double_sigmoid"] = "sigmoid"

    @property
    def widths(self) -> list[int]:
        """The channels of q, k and v."""
        return [self.key_heads * self.key_dim] * 2 + [self.value_heads * self.value_dim]

    @property
    def gate_shape(self) -> tuple[int, ...]:
        """Of one token's g."""
        return (self.value_heads, self.key_dim) if self.rule == "kda" else (self.value_heads,)

    @property
    def norm_activation(self) -> Literal["silu", "sigmoid"]:
        return "sigmoid" if self.rule == "kda" else "silu"

    def sharded(self, ranks: int) -> "Linear":
        key_heads = _share(self.key_heads, ranks, "linear key heads")
        return replace(self, key_heads=key_heads, value_heads=self.value_heads // ranks)


@dataclass(frozen=True)
class Attention:
    """The softmax layers. With `latent`, the sizes are those of a prefill, before absorption."""

    layers: int
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    latent: tuple[int, int] | None = None  # the two parts of a cached row: the values, and the rest of the key
    softcap: float | None = None
    sinks: bool = False

    def sharded(self, ranks: int) -> "Attention":
        heads, replicated = _share(self.heads, ranks, "attention heads"), ranks % self.kv_heads == 0
        return replace(self, heads=heads, kv_heads=1 if replicated else _share(self.kv_heads, ranks, "KV heads"))


@dataclass(frozen=True)
class Residuals:
    layers: int
    hidden: int
    block: int  # layers

    @property
    def reads(self) -> int:
        return 2 * self.layers + 1

    @property
    def writes(self) -> range:
        """The reads that store their prefix in the bank."""
        return range(0, 2 * self.layers, 2 * self.block)

    def nvb(self, read: int) -> int:
        return sum(write < read for write in self.writes)

    def restarts(self, read: int) -> bool:
        """Whether the prefix is one tensor, with nothing to add."""
        return read == 0 or read - 1 in self.writes


@dataclass(frozen=True)
class Model:
    linear: Linear | None
    attention: Attention | None
    residuals: Residuals | None = None
    config: Mapping[str, Any] = field(default_factory=dict, compare=False)  # the text model's, if one was read

    def sharded(self, ranks: int) -> "Model":
        """Ranks divide the heads, and each has all of a residual's columns."""
        linear, attention = self.linear and self.linear.sharded(ranks), self.attention and self.attention.sharded(ranks)
        return replace(self, linear=linear, attention=attention)
