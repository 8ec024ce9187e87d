"""Every attention residual of one forward pass, by default Kimi K3's."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

import plait
from plait.bench.families.base import Case, Random, Sample, Step, spread
from plait.reference import residual as reference
from plait.startup.model import Residuals

_SUBLAYERS = 7  # outputs that take turns, since one for each read would not fit a small card
_CHECKED_EVERY = 11  # reads. It shares no factor with a block's reads, so it meets every kind

Reader = Callable[..., Tensor]  # (the read's number, prefix, *, addend, prefix_out, out)


@dataclass(frozen=True)
class Reads:
    """A step, whose reads a whole model can also take between its layers. It returns those that are checked."""

    one_by_one: Callable[[], Iterator[Tensor]]

    def __call__(self, layer: int) -> tuple[Tensor, ...]:
        return tuple(islice(self.one_by_one(), 0, None, _CHECKED_EVERY))


class PassInputs(NamedTuple):
    sublayers: list[Tensor]  # each [tokens, hidden]. The first also stands for the embeddings
    score_weights: Tensor  # [reads, hidden], like the norms'
    norm_weights: Tensor
    bank: Tensor
    prefix: Tensor
    checked: Tensor  # [some reads, tokens, hidden]
    out: Tensor  # of the other reads


@dataclass(frozen=True)
class ResidualPassCase(Case[PassInputs]):
    """With a `ResidualBank` if the reads are `shared`, and otherwise with a call for each."""

    tokens: int
    shared: bool
    depth: int = 93
    block: int = 12
    hidden: int = 7168
    eps: float = 1e-5

    @property
    def family(self) -> str:
        return "residual-pass"

    @property
    def name(self) -> str:
        return f"T{self.tokens} {'bank' if self.shared else 'calls'}"

    @property
    def schedule(self) -> Residuals:
        return Residuals(self.depth, self.hidden, self.block)

    @property
    def nbytes(self) -> int:
        """Of separate calls, which is the floor that sharing goes below. A sum goes to the prefix or to the bank."""
        schedule = self.schedule
        rows = sum(schedule.nvb(read) + (2 if schedule.restarts(read) else 4) for read in range(schedule.reads)) + 1
        return rows * self.tokens * self.hidden * 2

    def inputs(self, device: str) -> PassInputs:
        normal, rows = Random(device).normal, (self.tokens, self.hidden)
        return PassInputs(
            sublayers=[normal(*rows) for _ in range(_SUBLAYERS)],
            score_weights=normal(self.schedule.reads, self.hidden) * 0.02,
            norm_weights=normal(self.schedule.reads, self.hidden),
            bank=normal(self.tokens, len(self.schedule.writes), self.hidden),
            prefix=normal(*rows),
            checked=normal(len(range(0, self.schedule.reads, _CHECKED_EVERY)), *rows),
            out=normal(*rows),
        )

    def reads_by(self, x: PassInputs, new_reader: Callable[[], Reader]) -> Reads:
        def one_by_one() -> Iterator[Tensor]:
            reader = new_reader()
            for read in range(self.schedule.reads):
                latest = x.sublayers[read % _SUBLAYERS]
                out = x.out if read % _CHECKED_EVERY else x.checked[read // _CHECKED_EVERY]
                if self.schedule.restarts(read):
                    prefix = latest
                    yield reader(read, prefix, out=out)
                else:
                    yield reader(
                        read,
                        prefix,
                        addend=latest,
                        prefix_out=None if read in self.schedule.writes else x.prefix,
                        out=out,
                    )
                    prefix = x.prefix

        return Reads(one_by_one)

    def _calls(self, x: PassInputs, function: Callable[..., Tensor]) -> Reader:
        def reader(read: int, prefix: Tensor, **tensors: Any) -> Tensor:
            options = {"nvb": self.schedule.nvb(read), "eps": self.eps, "write_prefix": read in self.schedule.writes}
            return function(prefix, x.bank, x.score_weights[read], x.norm_weights[read], **options, **tensors)

        return reader

    def _bank(self, x: PassInputs) -> Reader:
        bank = plait.ResidualBank(x.bank, x.score_weights, writes=self.schedule.writes, eps=self.eps)
        return lambda read, prefix, **tensors: bank.read(prefix, x.norm_weights[read], **tensors)

    def plait_step(self, x: PassInputs) -> Step:
        return self.reads_by(x, lambda: self._bank(x) if self.shared else self._calls(x, plait.attn_residual))

    def expected(self, x: PassInputs, layer: int) -> Sample:
        some = spread(self.tokens)
        x = x._replace(
            sublayers=[rows[some] for rows in x.sublayers],
            bank=x.bank[some],
            prefix=x.prefix[some],
            checked=x.checked[:, some].to(torch.float64),
            out=x.out[some],
        )
        calls = self._calls(x, lambda *tensors, out, **options: out.copy_(reference.attn_residual(*tensors, **options)))
        return self._by_read(self.reads_by(x, lambda: calls)(layer))

    def sample(self, x: PassInputs, layer: int, result: Sequence[Tensor]) -> Sample:
        return self._by_read([out[spread(self.tokens)] for out in result])

    def _by_read(self, checked: Sequence[Tensor]) -> Sample:
        return {f"read {place * _CHECKED_EVERY}": out for place, out in enumerate(checked)}
