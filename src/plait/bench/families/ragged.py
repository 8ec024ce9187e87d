"""Causal softmax attention for requests of any sizes. Peers read packed keys, also where plait reads pages."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import plait
from plait.bench.families.attention import PARTS, SAMPLED_QUERIES
from plait.bench.families.base import Case, Random, Sample, Step
from plait.bench.families.paged import LATENT_PAGE_SIZE, PAGE_SIZE, latent_step, paginate
from plait.reference import softmax as reference


class RaggedInputs(NamedTuple):
    q: Tensor  # [tokens, heads, dim]
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor


@dataclass(frozen=True)
class RaggedCase(Case[RaggedInputs]):
    """A step returns the packed output."""

    kind: Literal["packed-attention", "paged-prefill", "paged-decode", "latent-decode"]
    label: str
    heads: int
    kv_heads: int
    dim: int
    queries: tuple[int, ...]  # of each request
    keys: tuple[int, ...]  # those of its queries included

    @property
    def family(self) -> str:
        return self.kind

    @property
    def name(self) -> str:
        return f"{self.heads}/{self.kv_heads} d{self.dim} {self.label}"

    @property
    def nbytes(self) -> int:
        return (sum(self.queries) * self.heads + sum(self.keys) * self.kv_heads) * 2 * self.dim * 2

    @property
    def flops(self) -> int:
        pairs = sum(q * k - q * (q - 1) // 2 for q, k in zip(self.queries, self.keys, strict=True))
        return 4 * pairs * self.heads * self.dim

    def has(self, contender: str) -> bool:
        return super().has(contender) and contender != "cudnn"  # PyTorch gives it only dense, top-left masks

    def inputs(self, device: str) -> RaggedInputs:
        normal = Random(device).normal
        q, (k, v) = normal(sum(self.queries), self.heads, self.dim), normal(2, sum(self.keys), self.kv_heads, self.dim)
        bounds = ([0, *accumulate(lengths)] for lengths in (self.queries, self.keys))
        return RaggedInputs(q, k, v, *(torch.tensor(x, dtype=torch.int32, device=device) for x in bounds))

    def plait_step(self, x: RaggedInputs) -> Step:
        if self.kind == "packed-attention":
            return lambda layer: plait.attention(
                x.q, x.k, x.v, cu_seqlens_q=x.cu_seqlens_q, cu_seqlens_k=x.cu_seqlens_k, causal=True
            )
        cache = paginate(self.keys, PAGE_SIZE, x.k, x.v)
        if len(set(self.queries)) > 1:
            return lambda layer: plait.paged_attention(x.q, *cache, cu_seqlens_q=x.cu_seqlens_q, causal=True)
        q = x.q.unflatten(0, (len(self.queries), -1))  # dense, as in the cases that these are compared with
        return lambda layer: plait.paged_attention(q, *cache, causal=True).flatten(0, 1)

    def _blocks(self) -> Iterator[tuple[str, slice, slice, slice, slice]]:
        """The queries, the keys that they see, the heads and the key heads of three blocks of the output."""
        group = self.heads // self.kv_heads
        for part, share in PARTS.items():
            request, head = int(share * (len(self.queries) - 1)), int(share * (self.kv_heads - 1))
            count = min(SAMPLED_QUERIES, self.queries[request])
            later = int((1 - share) * (self.queries[request] - count))
            query_end, key_end = (sum(lengths[: request + 1]) - later for lengths in (self.queries, self.keys))
            rows = slice(query_end - count, query_end), slice(sum(self.keys[:request]), key_end)
            yield part, *rows, slice(head * group, (head + 1) * group), slice(head, head + 1)

    def expected(self, x: RaggedInputs, layer: int) -> Sample:
        parts = {}
        for part, queries, keys, heads, kv_heads in self._blocks():
            k, v = x.k[None, keys, kv_heads], x.v[None, keys, kv_heads]
            parts[part] = reference.attention(x.q[None, queries, heads], k, v, causal=True)[0]
        return parts

    def sample(self, x: RaggedInputs, layer: int, result: Tensor) -> Sample:
        return {part: result[queries, heads] for part, queries, _, heads, _ in self._blocks()}


@dataclass(frozen=True)
class RaggedLatentCase(RaggedCase):
    """One query for each request. The first `value_dim` numbers of a key are also its value."""

    value_dim: int

    @property
    def name(self) -> str:
        return f"{self.heads}/{self.kv_heads} d{self.dim}/{self.value_dim} {self.label}"

    @property
    def nbytes(self) -> int:
        return (
            sum(self.keys) * self.kv_heads * self.dim + len(self.keys) * self.heads * (self.dim + self.value_dim)
        ) * 2

    @property
    def flops(self) -> int:
        return 2 * sum(self.keys) * self.heads * (self.dim + self.value_dim)

    def inputs(self, device: str) -> RaggedInputs:
        x = super().inputs(device)
        return x._replace(v=x.k[..., : self.value_dim])

    def plait_step(self, x: RaggedInputs) -> Step:
        step = latent_step(self.value_dim, x.q[:, None], *paginate(self.keys, LATENT_PAGE_SIZE, x.k))
        return lambda layer: step(layer)[:, 0]
