"""Softmax attention on a paged cache, for requests of one size. plait reads shuffled pages, and peers unpaged keys."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import plait
from plait.bench.families.attention import AttentionCase, AttentionInputs
from plait.bench.families.base import Random, Step
from plait.bench.peers import PLAIT
from plait.softmax.options import E4M3, E4M3_MAX

PAGE_SIZE = 16  # unless a case's name says otherwise
LATENT_PAGE_SIZE = 64
_FP8_SCALES = {"k_scale": 2.0**-5, "v_scale": 2.0**-6}  # powers of two, so that bf16 holds what the bytes stand for


def paginate(lengths: Sequence[int], page_size: int, *packed: Tensor) -> tuple[Tensor, ...]:
    """A cache of shuffled pages for each tensor [tokens, kv_heads, dim], then the page table and `cache_seqlens`."""
    device = packed[0].device
    cache_seqlens = torch.tensor(lengths, dtype=torch.int32, device=device)
    keys = torch.arange(-(-max(lengths) // page_size) * page_size, device=device)
    used = keys < cache_seqlens[:, None]
    owned = used[:, ::page_size]
    pages = Random(str(device)).permutation(int(owned.sum()))
    table = pages.new_zeros(owned.shape).masked_scatter(owned, pages)
    cells = (table[:, keys // page_size] * page_size + keys % page_size)[used]
    caches = [x.new_zeros(len(pages) * page_size, *x.shape[1:]).index_copy_(0, cells, x) for x in packed]
    return *(cache.unflatten(0, (-1, page_size)) for cache in caches), table, cache_seqlens


def latent_step(value_dim: int, queries: Tensor, cache: Tensor, table: Tensor, lengths: Tensor) -> Step:
    (qv, q), (v, k) = (whole.tensor_split([value_dim], -1) for whole in (queries, cache))
    return lambda layer: plait.paged_attention(q, k, v, table, lengths, qv=qv)


@dataclass(frozen=True)
class PagedPrefillCase(AttentionCase):
    page_size: int = PAGE_SIZE

    @property
    def family(self) -> str:
        return "paged-prefill"

    @property
    def name(self) -> str:
        return f"{super().name} page{self.page_size}"

    def _paginate(self, *dense: Tensor) -> tuple[Tensor, ...]:
        return paginate([self.keys] * self.batch, self.page_size, *(x.flatten(0, 1) for x in dense))

    def plait_step(self, x: AttentionInputs) -> Step:
        cache = self._paginate(x.k, x.v)
        return lambda layer: plait.paged_attention(x.q, *cache, causal=self.causal)


@dataclass(frozen=True)
class PagedDecodeCase(PagedPrefillCase):
    """One query for each request."""

    @property
    def family(self) -> str:
        return "paged-decode"

    @property
    def name(self) -> str:
        return self._shape if self.page_size == PAGE_SIZE else f"{self._shape} page{self.page_size}"

    @property
    def queries(self) -> int:
        return 1

    @property
    def nbytes(self) -> int:
        return self.batch * self.keys * self.kv_heads * (self.dim + self.value_dim) * 2


@dataclass(frozen=True)
class Fp8DecodeCase(PagedDecodeCase):
    """The cache is e4m3 with scales, and the inputs are the numbers that it stands for."""

    @property
    def name(self) -> str:
        return f"{super().name} fp8"

    @property
    def nbytes(self) -> int:
        return super().nbytes // 2

    def has(self, contender: str) -> bool:
        return contender == PLAIT

    def inputs(self, device: str) -> AttentionInputs:
        x = super().inputs(device)
        for tensor, scale in zip((x.k, x.v), _FP8_SCALES.values(), strict=True):
            tensor.copy_((tensor / scale).clamp(-E4M3_MAX, E4M3_MAX).to(E4M3)).mul_(scale)
        return x

    def plait_step(self, x: AttentionInputs) -> Step:
        k, v, table, lengths = self._paginate(x.k / _FP8_SCALES["k_scale"], x.v / _FP8_SCALES["v_scale"])
        cache = k.to(E4M3), v.to(E4M3), table, lengths
        k_scale, v_scale = (torch.tensor(scale, device=x.q.device) for scale in _FP8_SCALES.values())
        return lambda layer: plait.paged_attention(x.q, *cache, k_scale=k_scale, v_scale=v_scale)


@dataclass(frozen=True)
class LatentDecodeCase(PagedDecodeCase):
    """A cached row of `dim` numbers is the key, and its first `value_dim` are also the value."""

    @property
    def family(self) -> str:
        return "latent-decode"

    @property
    def name(self) -> str:
        return self._shape

    @property
    def nbytes(self) -> int:
        return self.batch * (self.keys * self.kv_heads * self.dim + self.heads * (self.dim + self.value_dim)) * 2

    def inputs(self, device: str) -> AttentionInputs:
        q, k, _ = super().inputs(device)
        return AttentionInputs(q, k, k[..., : self.value_dim])

    def plait_step(self, x: AttentionInputs) -> Step:
        return latent_step(self.value_dim, x.q, *self._paginate(x.k))
