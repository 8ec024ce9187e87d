"""Attention residuals with the output norm."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

import plait
from plait.bench.families.base import LAYERS, Case, Random, Sample, Step, spread
from plait.reference import residual as reference

BANK_ROWS = 8
LONG_TOKENS = 4096  # from here on one layer takes long enough to be timed alone


class ResidualInputs(NamedTuple):
    prefixes: list[Tensor]  # one for each layer, like the banks
    banks: list[Tensor]
    score_weight: Tensor
    norm_weight: Tensor
    out: Tensor


@dataclass(frozen=True)
class ResidualCase(Case[ResidualInputs]):
    """A step returns the output."""

    tokens: int
    nvb: int
    hidden: int = 7168
    eps: float = 1e-6

    @property
    def family(self) -> str:
        return "residual"

    @property
    def name(self) -> str:
        return f"T{self.tokens} nvb{self.nvb}"

    @property
    def nbytes(self) -> int:
        return (self.nvb + 2) * self.tokens * self.hidden * 2

    @property
    def layers(self) -> int:
        return LAYERS if self.tokens < LONG_TOKENS else 1

    def inputs(self, device: str) -> ResidualInputs:
        normal = Random(device).normal
        return ResidualInputs(
            prefixes=[normal(self.tokens, self.hidden) for _ in range(self.layers)],
            banks=[normal(self.tokens, BANK_ROWS, self.hidden) for _ in range(self.layers)],
            score_weight=normal(self.hidden) * 0.02,
            norm_weight=normal(self.hidden),
            out=normal(self.tokens, self.hidden),
        )

    def plait_step(self, x: ResidualInputs) -> Step:
        return lambda layer: plait.attn_residual(
            x.prefixes[layer], x.banks[layer], x.score_weight, x.norm_weight, nvb=self.nvb, eps=self.eps, out=x.out
        )

    def expected(self, x: ResidualInputs, layer: int) -> Sample:
        prefix, bank = (t[layer][spread(self.tokens)] for t in (x.prefixes, x.banks))
        return {
            "the output": reference.attn_residual(
                prefix, bank, x.score_weight, x.norm_weight, nvb=self.nvb, eps=self.eps
            )
        }

    def sample(self, x: ResidualInputs, layer: int, result: Tensor) -> Sample:
        return {"the output": result[spread(self.tokens)]}
