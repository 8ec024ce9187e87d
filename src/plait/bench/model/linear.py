"""A delta-rule layer's whole prefill: the convolution, the gates, the recurrence and the gated norm."""

from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

import plait
from plait.bench.families.base import Case, Random, Sample, Step
from plait.bench.families.prefill import PrefillCase, PrefillInputs
from plait.bench.families.step import CONV_WIDTH, draw_conv_and_norm
from plait.reference import conv_norm as reference


class LayerInputs(NamedTuple):
    bare: PrefillInputs  # for the gates, the state and the batch
    qkv: Tensor  # [tokens, channels], before the convolution
    conv: plait.Conv
    norm: plait.Norm
    has_state: Tensor

    def batch(self) -> dict[str, Any]:
        return {"cu_seqlens": self.bare.cu_seqlens, "slots": self.bare.slots, "has_state": self.has_state}


@dataclass(frozen=True)
class LayerPrefillCase(Case[LayerInputs]):
    """A step returns the normed output, and updates both states."""

    bare: PrefillCase

    @property
    def family(self) -> str:
        return "layer-prefill"

    @property
    def name(self) -> str:
        return self.bare.name

    @property
    def nbytes(self) -> int:
        """As if the three were one kernel, which would only read z besides."""
        return self.bare.nbytes + sum(self.bare.lengths) * self.bare.value_heads * self.bare.dim * 2

    @property
    def flops(self) -> int:
        return self.bare.flops

    def inputs(self, device: str) -> LayerInputs:
        x = self.bare.inputs(device)
        qkv = torch.cat(x[:3], 2).flatten(2)[0]
        (conv,), norm = draw_conv_and_norm(
            Random(device, seed=1), self.bare.rule, len(x.state), qkv.shape[1], x.v.shape
        )
        return LayerInputs(x, qkv, conv, norm, torch.ones_like(x.slots, dtype=torch.bool))

    def heads(self, qkv: Tensor) -> list[Tensor]:
        bare = self.bare
        return list(qkv.view(1, len(qkv), -1, bare.dim).split([bare.key_heads, bare.key_heads, bare.value_heads], 2))

    def _convolved(self, x: LayerInputs, history: Tensor) -> list[Tensor]:
        return self.heads(plait.causal_conv(x.qkv, cast(Tensor, x.conv.weight), None, history, **x.batch()))

    def plait_step(self, x: LayerInputs) -> Step:
        options, (z, weight, eps, activation) = x.bare.options() | x.batch(), x.norm

        def step(layer: int) -> Tensor:
            q, k, v = self._convolved(x, x.conv.state)
            out = plait.delta_prefill(q, k, v, x.bare.g, x.bare.beta, x.bare.state, **options)
            return plait.gated_norm(out, z, weight, eps=eps, activation=activation, out=out)

        return step

    def expected(self, x: LayerInputs, layer: int) -> Sample:
        with plait.use_backend("torch"):
            q, k, v = self._convolved(x, x.conv.state.clone())
        bare, (z, weight, eps, activation) = self.bare.expected(x.bare._replace(q=q, k=k, v=v), layer), x.norm
        z = z[:, :, self.bare.sampled_heads()[1]]
        ends = x.bare.cu_seqlens[1:, None] + torch.arange(1 - CONV_WIDTH, 0, device=z.device)
        return {
            "the output": reference.gated_norm(bare["the output"], z, weight, eps=eps, activation=activation),
            "the final state": bare["the final state"],
            "the convolution's state": x.qkv[ends].mT,
        }

    def sample(self, x: LayerInputs, layer: int, result: Tensor) -> Sample:
        bare = self.bare.sample(x.bare, layer, (result, x.bare.state))
        return {part: bare[part] for part in ("the output", "the final state")} | {
            "the convolution's state": x.conv.state
        }
