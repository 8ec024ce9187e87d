"""Attention residuals with the output norm."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import plait
from plait.bench.families.base import LAYERS, Case, Random, Sample, Step, spread
from plait.compat.fla import fused_attnres
from plait.reference import residual as reference

BANK_ROWS = 8
LONG_TOKENS = 4096  # from here on one layer takes long enough to be timed alone


class ResidualInputs(NamedTuple):
    prefixes: list[Tensor]  # one for each layer, like the banks
    banks: list[Tensor]
    score_weight: Tensor
    norm_weight: Tensor
    out: Tensor

    def separate_rows(self, nvb: int) -> list[list[Tensor]]:
        """For each layer, as FLA keeps them. The copies are not timed."""
        layers = zip(self.prefixes, self.banks, strict=True)
        return [[*(bank[:, row].contiguous() for row in range(nvb)), prefix] for prefix, bank in layers]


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

    @property
    def bank_rows(self) -> int:
        return BANK_ROWS

    def inputs(self, device: str) -> ResidualInputs:
        normal = Random(device).normal
        return ResidualInputs(
            prefixes=[normal(self.tokens, self.hidden) for _ in range(self.layers)],
            banks=[normal(self.tokens, self.bank_rows, self.hidden) for _ in range(self.layers)],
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


@dataclass(frozen=True)
class ResidualFormCase(ResidualCase):
    """Other calls than the plain one. "add" stores the sum, and "add write" stores it in the bank too."""

    form: Literal["plain", "add", "add write", "separate"] = "plain"

    @property
    def family(self) -> str:
        return "residual-forms"

    @property
    def name(self) -> str:
        return f"{super().name} {self.form}"

    @property
    def nbytes(self) -> int:
        return (self.nvb + 2 + {"add": 2, "add write": 3}.get(self.form, 0)) * self.tokens * self.hidden * 2

    @property
    def bank_rows(self) -> int:
        return max(BANK_ROWS, self.nvb + 1)

    def _addends(self, x: ResidualInputs) -> list[Tensor]:
        return [prefix.roll(1, 1) for prefix in x.prefixes]

    def plait_step(self, x: ResidualInputs) -> Step:
        if self.form == "plain":
            return super().plait_step(x)
        if self.form == "separate":
            rows, ones = x.separate_rows(self.nvb), torch.ones_like(x.score_weight)
            return lambda layer: fused_attnres(x.score_weight, rows[layer], ones, x.norm_weight, self.eps)
        addends, summed = self._addends(x), torch.empty_like(x.out)
        return lambda layer: plait.attn_residual(
            *(x.prefixes[layer], x.banks[layer], x.score_weight, x.norm_weight),
            nvb=self.nvb,
            eps=self.eps,
            addend=addends[layer],
            prefix_out=summed,
            write_prefix=self.form == "add write",
            out=x.out,
        )

    def expected(self, x: ResidualInputs, layer: int) -> Sample:
        if self.form in ("add", "add write"):
            x = x._replace(prefixes=list(map(torch.add, x.prefixes, self._addends(x))))
        written = {"the bank's new row": x.prefixes[layer][spread(self.tokens)]} if self.form == "add write" else {}
        return super().expected(x, layer) | written

    def sample(self, x: ResidualInputs, layer: int, result: Tensor) -> Sample:
        row = x.banks[layer][spread(self.tokens), self.nvb]
        return super().sample(x, layer, result) | ({"the bank's new row": row} if self.form == "add write" else {})
