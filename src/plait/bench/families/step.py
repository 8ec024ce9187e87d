"""A layer's whole decode step: the convolution, the gates, the recurrence and the gated norm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

import plait
from plait.bench.families.base import LAYERS, Case, Random, Sample, Step, spread
from plait.bench.families.decode import DecodeCase, DecodeInputs

CONV_WIDTH = 4


def draw_conv_and_norm(
    random: Random, rule: str, slots: int, channels: int, out_shape: Sequence[int], layers: int = 1
) -> tuple[list[plait.Conv], plait.Norm]:
    """In the layouts and dtypes that SGLang gives Qwen (GDN) and Kimi (KDA)."""
    kda, history = rule == "kda", CONV_WIDTH - 1
    weight = random.normal(channels, CONV_WIDTH, dtype=torch.float32 if kda else torch.bfloat16) * 0.5
    states = [
        random.normal(slots, history, channels).mT if kda else random.normal(slots, channels, history)
        for _ in range(layers)
    ]
    z, norm_weight = random.normal(*out_shape), random.normal(out_shape[-1])
    norm = plait.Norm(z, norm_weight, 1e-5, "sigmoid") if kda else plait.Norm(z, norm_weight, 1e-6, "silu")
    return [plait.Conv(weight, state) for state in states], norm


class StepInputs(NamedTuple):
    bare: DecodeInputs  # here qkv has yet to pass through the convolution
    convs: list[plait.Conv]  # one for each layer
    norm: plait.Norm


@dataclass(frozen=True)
class StepCase(Case[StepInputs]):
    """A step returns the normed output, and updates the layer's pool, ring and convolution state."""

    bare: DecodeCase  # the recurrence alone

    @property
    def family(self) -> str:
        return "step"

    @property
    def name(self) -> str:
        return self.bare.name + (" ring" if self.bare.ring else "")

    @property
    def nbytes(self) -> int:
        window = self.bare.channels * (CONV_WIDTH - 1) * torch.bfloat16.itemsize
        return self.bare.nbytes + 2 * self.bare.batch * window

    @property
    def layers(self) -> int:
        return LAYERS

    def has(self, contender: str) -> bool:
        return super().has(contender) and self.bare.has(contender)

    def inputs(self, device: str) -> StepInputs:
        random, bare = Random(device), self.bare
        x, out_shape = bare.draw(random, LAYERS), (bare.batch, bare.value_heads, bare.dim)
        return StepInputs(x, *draw_conv_and_norm(random, bare.rule, len(x.pool(0)), bare.channels, out_shape, LAYERS))

    def plait_step(self, x: StepInputs) -> Step:
        return self.bare.plait_step(x.bare, x.convs, x.norm)

    def _sampled_windows(self, x: StepInputs, layer: int) -> Tensor:
        return x.convs[layer].state[x.bare.slots[spread(self.bare.batch)]]

    def expected(self, x: StepInputs, layer: int) -> Sample:
        conv = x.convs[layer]._replace(state=self._sampled_windows(x, layer))
        norm = x.norm._replace(z=x.norm.z[spread(self.bare.batch)])
        return self.bare.expected(x.bare, layer, conv=conv, norm=norm) | {"the convolution's state": conv.state}

    def sample(self, x: StepInputs, layer: int, result: Tensor) -> Sample:
        return self.bare.sample(x.bare, layer, result) | {"the convolution's state": self._sampled_windows(x, layer)}
