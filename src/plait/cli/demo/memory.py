"""A stack's state pools, rings and paged cache."""

from typing import Any

import torch
from torch import Tensor

from plait import Conv, ReplayRing
from plait.cli.demo.stacks import CONV_WIDTH, LINEAR_DIM, DeltaLayer, Stack

PAGE_SIZE = 16


class Memory:
    """Whatever no request owns holds NaN, so a stray read spoils the output. `ops` has plait's functions."""

    def __init__(self, stack: Stack, ops: Any, slots: int, pages: int) -> None:
        def dirty(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            return torch.full(shape, torch.nan, dtype=dtype, device=stack.device)

        self._ops, self._device = ops, stack.device
        self.conv: dict[DeltaLayer, Conv] = {}
        self.state: dict[DeltaLayer, Tensor] = {}
        self.ring: dict[DeltaLayer, ReplayRing] = {}
        cursor = self.ints([stack.replay_ring - 1] * slots)  # all layers share it. Until reset, it says NaN is live
        for layer in stack.linear:
            self.conv[layer] = Conv(layer.conv_weight, dirty(slots, layer.channels, CONV_WIDTH - 1))
            self.state[layer] = dirty(slots, layer.value_heads, LINEAR_DIM, LINEAR_DIM, dtype=torch.float32)
            if length := stack.replay_ring:
                self.ring[layer] = ReplayRing(
                    dirty(slots, layer.value_heads, length, LINEAR_DIM),
                    dirty(slots, layer.key_heads, length, LINEAR_DIM),
                    dirty(slots, layer.value_heads, length, *layer.gate_shape[1:], dtype=torch.float32),
                    cursor,
                )
        self._any_ring = self.ring.get(stack.linear[0])
        self._pools = [*self.state.values(), *(conv.state for conv in self.conv.values())]
        softmax = stack.softmax
        self.kv = [dirty(pages, PAGE_SIZE, softmax.kv_heads, dim) for dim in (softmax.key_dim, softmax.value_dim)]

    def ints(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)

    def advance(self, slots: Tensor, **accepted: Any) -> None:
        if self._any_ring:
            self._ops.replay_advance(self._any_ring, slots, **accepted)

    def reset(self, slot: int) -> None:
        if self._any_ring:
            self._ops.replay_reset(self._any_ring, self.ints([slot]))

    def copy(self, slot: int, pages: list[int], new_slot: int, new_pages: list[int]) -> None:
        for layer, ring in self.ring.items():  # the pool lacks the steps that are in the ring
            self._ops.replay_flush(self.state[layer], ring, self.ints([slot]))
        self.reset(slot)
        for pool in self._pools:
            pool[new_slot] = pool[slot]
        for cache in self.kv:
            cache[new_pages[: len(pages)]] = cache[pages]

    def spoil(self, slot: int, pages: list[int]) -> None:
        for pool in (*self._pools, *(records for ring in self.ring.values() for records in (ring.d, ring.k, ring.g))):
            pool[slot] = torch.nan
        for cache in self.kv:
            cache[pages] = torch.nan
