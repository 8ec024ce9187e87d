"""A softmax layer: it stores its new keys and values, and attends.

Every contender stores with plait's kernel, since cuDNN has none and SGLang's is not in Triton.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import plait
from plait.bench.families.attention import AttentionCase, AttentionInputs
from plait.bench.families.base import Case, Random, Sample, Step
from plait.bench.families.paged import (
    LATENT_PAGE_SIZE,
    PAGE_SIZE,
    LatentDecodeCase,
    PagedDecodeCase,
    latent_step,
    paginate,
)
from plait.bench.peers import PEERS, PLAIT
from plait.startup.model import Attention


class Cache(NamedTuple):
    rows: list[Tensor]  # [pages, page_size, heads, dim]: keys and values, or one tensor for a latent cache
    table: Tensor
    lengths: Tensor


@dataclass(frozen=True)
class AttentionLayerCase(Case[AttentionInputs]):
    """A prefill attends to its own keys, before any absorption, and a decode step to the cache."""

    shape: Attention
    batch: int
    keys: int
    decodes: bool

    @property
    def plain(self) -> AttentionCase:
        heads, kv_heads, dim, value_dim = self.shape.heads, self.shape.kv_heads, self.shape.dim, self.shape.value_dim
        if not self.decodes:
            return AttentionCase(heads, kv_heads, dim, value_dim, self.batch, self.keys, causal=True)
        if latent := self.shape.latent:
            return LatentDecodeCase(heads, 1, sum(latent), latent[0], self.batch, self.keys)
        return PagedDecodeCase(heads, kv_heads, dim, value_dim, self.batch, self.keys)

    @property
    def family(self) -> str:
        return "attention-step" if self.decodes else "attention-prefill"

    @property
    def name(self) -> str:
        return self.plain.name

    @property
    def nbytes(self) -> int:
        return self.plain.nbytes

    @property
    def flops(self) -> int:
        return self.plain.flops

    def has(self, contender: str) -> bool:
        return super().has(contender) or (contender == "cudnn" and self.plain.has(contender))

    def inputs(self, device: str) -> AttentionInputs:
        return self.plain.inputs(device)

    def expected(self, x: AttentionInputs, layer: int) -> Sample:
        return self.plain.expected(x, layer)

    def sample(self, x: AttentionInputs, layer: int, result: Tensor) -> Sample:
        return self.plain.sample(x, layer, result)

    def _cached_rows(self, x: AttentionInputs) -> list[Tensor]:
        """Each [requests, keys, heads, dim]."""
        if not self.shape.latent:
            return [x.k, x.v]
        return [
            x.k if self.decodes else Random(str(x.q.device)).normal(self.batch, self.keys, 1, sum(self.shape.latent))
        ]

    def halves(self, rows: list[Tensor]) -> list[Tensor]:
        """Keys and values, as plait takes them."""
        return list(rows[0].split(list(self.shape.latent), -1))[::-1] if self.shape.latent else rows

    def _attend(self, contender: str, x: AttentionInputs, cache: Cache) -> Step:
        if contender == "cudnn":
            return self.plain.peer_step(contender, x)
        if contender != PLAIT:
            return PEERS[contender].adapter(self.family)(self, (x, cache))
        if not self.decodes:
            return self.plain.plait_step(x)
        if self.shape.latent:
            return latent_step(self.shape.latent[0], x.q, cache.rows[0], cache.table, cache.lengths)
        k, v = cache.rows
        return lambda layer: plait.paged_attention(x.q, k, v, cache.table, cache.lengths)

    def peer_step(self, peer: str, x: AttentionInputs) -> Step:
        rows, page_size = self._cached_rows(x), LATENT_PAGE_SIZE if self.shape.latent else PAGE_SIZE
        *pages, table, lengths = paginate([self.keys] * self.batch, page_size, *(each.flatten(0, 1) for each in rows))
        if peer == "cudnn" and self.decodes:  # it reads no pages, so each request is one
            pages, table = rows, torch.arange(self.batch, dtype=table.dtype, device=table.device)[:, None]
        k, v = self.halves([each[:, -self.plain.queries :].clone() for each in rows])
        k_cache, v_cache = self.halves(pages)
        stored, attend = lengths - self.plain.queries, self._attend(peer, x, Cache(pages, table, lengths))

        def step(layer: int) -> Tensor:
            plait.append_kv(k, v, k_cache, v_cache, table, stored)
            return attend(layer)

        return step

    def plait_step(self, x: AttentionInputs) -> Step:
        return self.peer_step(PLAIT, x)
