"""Two ways to run a stack: a batch on a state pool and a paged cache, and one whole request through the reference."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from plait import ReplayRing, reference
from plait.cli.demo.stacks import CONV_WIDTH, LINEAR_DIM, AttentionLayer, DeltaLayer, Stack

PAGE_SIZE = 16


class Memory:
    """A stack's state pools and paged cache. Whatever no request owns holds NaN, so a stray read spoils the output."""

    def __init__(self, stack: Stack, slots: int, pages: int) -> None:
        def dirty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            return torch.full(shape, torch.nan, dtype=dtype, device=stack.device)

        self.conv: dict[DeltaLayer, Tensor] = {}
        self.state: dict[DeltaLayer, Tensor] = {}
        self.ring: dict[DeltaLayer, tuple[Tensor, Tensor, Tensor]] = {}
        for layer in stack.linear:
            self.conv[layer] = dirty(slots, layer.channels, CONV_WIDTH - 1)
            self.state[layer] = dirty(slots, layer.value_heads, LINEAR_DIM, LINEAR_DIM, dtype=torch.float32)
            if length := stack.replay_ring:
                self.ring[layer] = (
                    dirty(slots, layer.value_heads, length, LINEAR_DIM),
                    dirty(slots, layer.key_heads, length, LINEAR_DIM),
                    dirty(slots, layer.value_heads, length, *layer.gate_shape[1:], dtype=torch.float32),
                )
        softmax = stack.softmax
        self.kv = [dirty(pages, PAGE_SIZE, softmax.kv_heads, dim) for dim in (softmax.key_dim, softmax.value_dim)]

    def spoil(self, slot: int, pages: list[int]) -> None:
        for pool in (*self.conv.values(), *self.state.values(), *(x for ring in self.ring.values() for x in ring)):
            pool[slot] = torch.nan
        for cache in self.kv:
            cache[pages] = torch.nan


class Batch(NamedTuple):
    cu_seqlens: Tensor
    slots: Tensor
    page_table: Tensor
    past: Tensor  # how many tokens of each request came before this batch
    ring_cursor: Tensor
    any_past: bool


class Prefill:
    """A piece of each request's prompt."""

    def __init__(self, ops: Any, memory: Memory, batch: Batch) -> None:
        self.ops, self._memory, self._batch = ops, memory, batch
        self._pool = {"cu_seqlens": batch.cu_seqlens, "slots": batch.slots, "has_state": batch.past > 0}

    def conv(self, layer: DeltaLayer, x: Tensor) -> Tensor:
        return self.ops.causal_conv(x, layer.conv_weight, None, self._memory.conv[layer], **self._pool)

    def delta(self, layer: DeltaLayer, *inputs: Tensor) -> Tensor:
        state = self._memory.state[layer]
        return self.ops.delta_prefill(*inputs, state, gate=layer.gate, beta_gate="sigmoid", **self._pool)

    def attend(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch, packed = self._batch, self._batch.cu_seqlens
        cache = *self._memory.kv, batch.page_table, batch.past
        out, lse = self.ops.attention(q, k, v, cu_seqlens_q=packed, cu_seqlens_k=packed, causal=True, return_lse=True)
        if batch.any_past:
            past_out, past_lse = self.ops.paged_attention(q, *cache, cu_seqlens_q=packed, return_lse=True)
            out, _ = self.ops.merge_attention([past_out, out], [past_lse, lse])
        self.ops.append_kv(k, v, *cache, cu_seqlens=packed)
        return out


class Decode:
    """One token of each request."""

    def __init__(self, ops: Any, memory: Memory, batch: Batch) -> None:
        self.ops, self._memory, self._batch = ops, memory, batch

    def conv(self, layer: DeltaLayer, x: Tensor) -> Tensor:
        return self.ops.causal_conv(x, layer.conv_weight, None, self._memory.conv[layer], slots=self._batch.slots)

    def delta(self, layer: DeltaLayer, *inputs: Tensor) -> Tensor:
        memory, batch = self._memory, self._batch
        ring = ReplayRing(*memory.ring[layer], batch.ring_cursor) if memory.ring else None
        return self.ops.delta_decode(
            *inputs, memory.state[layer], slots=batch.slots, gate=layer.gate, beta_gate="sigmoid", ring=ring
        )

    def attend(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cache, past = (*self._memory.kv, self._batch.page_table), self._batch.past
        self.ops.append_kv(k[:, None], v[:, None], *cache, past)
        return self.ops.paged_attention(q[:, None], *cache, past + 1, causal=True)[:, 0]


class Alone:
    """All of one request's tokens at once, through the reference: no pool, pages or ring."""

    ops: Any = reference

    def conv(self, layer: DeltaLayer, x: Tensor) -> Tensor:
        return reference.causal_conv(x[None], layer.conv_weight)[0]

    def delta(self, layer: DeltaLayer, *inputs: Tensor) -> Tensor:
        return self.ops.delta_prefill(*(x[None] for x in inputs), gate=layer.gate, beta_gate="sigmoid")[0]

    def attend(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return reference.attention(q[None], k[None], v[None], causal=True)[0]
