"""Softmax attention: dense prefill."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

import plait
from plait.bench.families.base import Case, Random, Sample, Step
from plait.reference import softmax as reference

SAMPLED_QUERIES = 16
PARTS = {"the start": 0.0, "the middle": 0.5, "the end": 1.0}  # how far along each axis a checked block lies


class AttentionInputs(NamedTuple):
    q: Tensor  # [batch, tokens, heads, dim]
    k: Tensor
    v: Tensor


@dataclass(frozen=True)
class AttentionCase(Case[AttentionInputs]):
    """A step returns the output, laid out like q."""

    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    batch: int
    keys: int
    causal: bool = False

    @property
    def family(self) -> str:
        return "attention"

    @property
    def name(self) -> str:
        return f"{self._shape} {'causal' if self.causal else 'full'}"

    @property
    def _shape(self) -> str:
        dims = f"{self.dim}" if self.dim == self.value_dim else f"{self.dim}/{self.value_dim}"
        return f"{self.heads}/{self.kv_heads} d{dims} {self.batch}x{self.keys}"

    @property
    def queries(self) -> int:
        return self.keys

    @property
    def nbytes(self) -> int:
        return self.batch * self.keys * (self.heads + self.kv_heads) * (self.dim + self.value_dim) * 2

    @property
    def flops(self) -> int:
        full = 2 * self.batch * self.heads * self.queries * self.keys * (self.dim + self.value_dim)
        return full // 2 if self.causal else full

    def has(self, contender: str) -> bool:
        return super().has(contender) and (contender != "fa2" or self.dim == self.value_dim)

    def inputs(self, device: str) -> AttentionInputs:
        normal = Random(device).normal
        return AttentionInputs(
            normal(self.batch, self.queries, self.heads, self.dim),
            normal(self.batch, self.keys, self.kv_heads, self.dim),
            normal(self.batch, self.keys, self.kv_heads, self.value_dim),
        )

    def plait_step(self, x: AttentionInputs) -> Step:
        return lambda layer: plait.attention(*x, causal=self.causal)

    def _blocks(self) -> Iterator[tuple[str, slice, slice, slice, slice]]:
        """The requests, queries, heads and key heads of three blocks along the diagonal of the output."""
        count, group = min(SAMPLED_QUERIES, self.queries), self.heads // self.kv_heads
        for part, share in PARTS.items():
            request, query, head = (
                int(share * last) for last in (self.batch - 1, self.queries - count, self.kv_heads - 1)
            )
            heads = slice(head * group, (head + 1) * group)
            yield part, slice(request, request + 1), slice(query, query + count), heads, slice(head, head + 1)

    def expected(self, x: AttentionInputs, layer: int) -> Sample:
        parts = {}
        for part, requests, queries, heads, kv_heads in self._blocks():
            # Masks align bottom-right, so a block of queries keeps its mask if its keys end where it does.
            seen = slice(queries.stop + self.keys - self.queries if self.causal else None)
            k, v = x.k[requests, seen, kv_heads], x.v[requests, seen, kv_heads]
            parts[part] = reference.attention(x.q[requests, queries, heads], k, v, causal=self.causal)
        return parts

    def sample(self, x: AttentionInputs, layer: int, result: Tensor) -> Sample:
        return {part: result[requests, queries, heads] for part, requests, queries, heads, _ in self._blocks()}
