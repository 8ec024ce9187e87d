"""All the mixers of one forward pass, in the model's order, and each kind of them alone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import torch

from plait.bench import timing
from plait.bench.families.base import Benchmark, Case, Sample, Step, Work
from plait.bench.families.decode import RING, DecodeCase
from plait.bench.families.prefill import PrefillCase
from plait.bench.families.residual_pass import Reads, ResidualPassCase
from plait.bench.families.step import StepCase
from plait.bench.model.attention import AttentionLayerCase
from plait.bench.model.linear import LayerPrefillCase
from plait.bench.peers import PLAIT
from plait.startup.model import Attention, Linear, Residuals

MODEL = "model"
_PEER = "sglang"
_HELPER = "cudnn"  # runs the peer's attention where it is the faster


@dataclass(frozen=True)
class Part(Case[Any]):
    """A model's layers of one kind, back to back."""

    case: Case
    title: str
    count: int

    @property
    def family(self) -> str:
        return "model-parts"

    @property
    def name(self) -> str:
        return self.title

    @property
    def nbytes(self) -> int:
        return self.case.nbytes

    @property
    def flops(self) -> int:
        return self.case.flops

    @property
    def layers(self) -> int:
        return self.count

    def has(self, contender: str) -> bool:
        return contender in (PLAIT, _PEER, _HELPER) and self.case.has(contender)

    def inputs(self, device: str) -> Any:
        return self.case.inputs(device)

    def _wrapping(self, step: Step) -> Step:
        """The case's own layers take turns."""
        return step if self.case.layers == 1 else lambda layer: step(layer % self.case.layers)

    def plait_step(self, x: Any) -> Step:
        return self._wrapping(self.case.plait_step(x))

    def peer_step(self, peer: str, x: Any) -> Step:
        return self._wrapping(self.case.peer_step(peer, x))

    def expected(self, x: Any, layer: int) -> Sample:
        return self.case.expected(x, layer % self.case.layers)

    def sample(self, x: Any, layer: int, result: Any) -> Sample:
        return self.case.sample(x, layer % self.case.layers, result)


@dataclass
class PassWork:
    linear: Work
    attention: Work
    residuals: Work | None = None
    mode: str = ""

    def check(self) -> float:
        return max(work.check() for work in (self.linear, self.attention, self.residuals) if work)

    @torch.no_grad()
    def run(self) -> None:
        """Softmax layers are spread evenly. A residual is read before each mixer and each MLP, and at the end."""
        softmax, layers = self.attention.case.layers, self.attention.case.layers + self.linear.case.layers
        reads: Iterator[object] = repeat(None)
        if self.residuals and isinstance(self.residuals.step, Reads):
            reads = self.residuals.step.one_by_one()
        for layer in range(layers):
            next(reads)
            before = layer * softmax // layers
            if (layer + 1) * softmax // layers > before:
                self.attention.step(before)
            else:
                self.linear.step(layer - before)
            next(reads)
        next(reads)

    def step(self, layer: int) -> None:
        self.run()


@dataclass(frozen=True)
class ModelPass(Benchmark):
    """A prefill of one request's `keys` tokens, or a step of `batch` requests that each have so many."""

    model: str
    linear: Linear
    attention: Attention
    residuals: Residuals | None
    batch: int
    keys: int
    decodes: bool

    @property
    def family(self) -> str:
        return MODEL

    @property
    def name(self) -> str:
        return f"{self.model} {'decode' if self.decodes else 'prefill'}"

    def _linear_parts(self) -> list[Part]:
        shape, title = self.linear, f"{self.name}, {self.linear.rule.upper()}"
        heads = shape.rule, shape.key_heads, shape.value_heads
        if not self.decodes:
            bare = PrefillCase(*heads, (self.keys,) * self.batch, shape.key_dim)
            bare = replace(bare, gate="unbounded") if shape.rule == "kda" and shape.lower_bound is None else bare
            return [Part(LayerPrefillCase(bare), title, shape.layers)]
        plain = DecodeCase(*heads, self.batch, torch.float32, dim=shape.key_dim, lower_bound=shape.lower_bound)
        return [
            Part(StepCase(replace(plain, ring=RING)), f"{title} ring", shape.layers),
            Part(StepCase(plain), title, shape.layers),
        ]

    def parts(self) -> list[list[Part]]:
        """For each kind of layer, the ways to run it. plait takes the first."""
        attention = AttentionLayerCase(self.attention, self.batch, self.keys, self.decodes)
        kinds = [self._linear_parts(), [Part(attention, f"{self.name}, attention", self.attention.layers)]]
        if shape := self.residuals:
            tokens = self.batch if self.decodes else self.batch * self.keys
            reads = ResidualPassCase(tokens, not self.decodes, shape.layers, shape.block, shape.hidden)
            kinds.append([Part(reads, f"{self.name}, all residuals", 1)])
        return kinds

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes * part.count for part, *_ in self.parts())

    @property
    def flops(self) -> int:
        return sum(part.flops * part.count for part, *_ in self.parts())

    def has(self, contender: str) -> bool:
        return contender in (PLAIT, _PEER)

    def _fastest(self, ways: list[Part], device: str) -> tuple[Work, str]:
        """The peers' best way, and its name. One that fails makes the whole pass fail, since it may be the best."""
        choices = [(part, peer) for part in ways for peer in (_PEER, _HELPER) if part.has(peer)]
        if len(choices) > 1:
            choices.sort(key=lambda choice: timing.time_graph(choice[0].build(choice[1], device).run))
        part, peer = choices[0]
        return part.build(peer, device), f"{part.title.removeprefix(f'{self.name}, ')} on {peer}"

    def build(self, contender: str = PLAIT, device: str = "cuda") -> PassWork:
        if contender == PLAIT:
            linear, attention, *residuals = (ways[0].build(PLAIT, device) for ways in self.parts())
            return PassWork(linear, attention, next(iter(residuals), None))
        (linear, attention, *residuals), modes = zip(
            *(self._fastest(ways, device) for ways in self.parts()), strict=True
        )
        return PassWork(linear, attention, next(iter(residuals), None), ", ".join(modes))
