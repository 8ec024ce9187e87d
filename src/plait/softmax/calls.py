"""The checked arguments of each softmax op, as every backend gets them.

Activations are [batch, tokens, heads, dim] with any strides. A packed one has a batch of 1 and its `cu_seqlens`.
"""

from typing import NamedTuple

from torch import Tensor

from plait.softmax.options import FAR


class AttentionCall(NamedTuple):
    q: Tensor
    k: Tensor  # [pages, page_size, kv_heads, dim] with a page table
    v: Tensor
    out: Tensor
    lse: Tensor | None  # [batch, tokens, heads], fp32
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seqused_q: Tensor | None
    seqused_k: Tensor | None  # always given with a page table
    first_key: Tensor | None
    page_table: Tensor | None
    sinks: Tensor | None
    qv: Tensor | None  # [batch, tokens, heads, value_dim], in q's dtype
    k_scale: Tensor | None  # [requests, kv_heads], fp32, with strides that may be 0; only with e4m3 keys and values
    v_scale: Tensor | None
    scale: float
    softcap: float  # 0 for none
    left: int | None  # a query at position p sees keys p - left to p + right; causal is right = 0
    right: int | None
    chunk: int  # 0 for none
    num_splits: int  # 0 to let the backend choose

    @property
    def capacity(self) -> int:
        """The most keys that a request can have."""
        return min(self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1]), FAR)

    @property
    def compiled_sizes(self) -> tuple[int, ...]:
        """The query heads of a KV head, both head sizes, and the page size if a request can have several pages."""
        paged = self.page_table is not None and self.page_table.shape[1] > 1
        return self.q.shape[2] // self.k.shape[2], self.q.shape[3], self.v.shape[3], self.k.shape[1] if paged else 0


class MergeCall(NamedTuple):
    outs: Tensor  # [parts, batch, tokens, heads, dim]
    lses: Tensor  # [parts, batch, tokens, heads]
    out: Tensor
    lse: Tensor | None  # [batch, tokens, heads]


class AppendCall(NamedTuple):
    k: Tensor
    v: Tensor
    k_cache: Tensor
    v_cache: Tensor
    page_table: Tensor
    cache_seqlens: Tensor
    cu_seqlens: Tensor | None
    k_scale: Tensor | None  # as in attention; only where 16-bit tokens go to an e4m3 cache
    v_scale: Tensor | None
