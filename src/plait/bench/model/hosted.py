"""The runs of `generate` in Transformers, as the suite takes them."""

from typing import NamedTuple

from plait.bench.model import generation
from plait.bench.peers import PLAIT
from plait.bench.results import Generated
from plait.bench.runner import summarize


class Hosted(NamedTuple):
    contender: str
    compiled: bool  # on a static cache. Inductor takes a minute or two

    @property
    def family(self) -> str:
        return "model-compiled" if self.compiled else "model"

    @property
    def name(self) -> str:
        return f"Qwen3.5-4B in Transformers, {self.contender}" + (", compiled" if self.compiled else "")

    def measure(self, device: str) -> Generated:
        try:
            done = generation.measure(self.contender, device, compiled=self.compiled)
        except Exception as error:  # Transformers may raise anything
            message = summarize(f"{type(error).__name__}: {error}")
            wrong = isinstance(error, generation.WrongLogits)
            return Generated(self.contender, self.compiled, "wrong" if wrong else "failed", message=message)
        contender = f"{self.contender} with FLA" if done.stock_uses_fla and self.contender != PLAIT else self.contender
        return Generated(contender, self.compiled, "ok", done.first_token_ms, done.tokens_per_s, done.error)


HOSTED = tuple(Hosted(contender, compiled) for compiled in (False, True) for contender in (PLAIT, "stock"))
