"""Another case's step, called eagerly and timed on the host: its checks, its choice of backend and its launch."""

from dataclasses import dataclass
from typing import Any

from plait.bench.families.base import Case, Sample, Step

HOST = "host"


@dataclass(frozen=True)
class HostCase(Case[Any]):
    called: Case

    @property
    def family(self) -> str:
        return HOST

    @property
    def name(self) -> str:
        return f"{self.called.family} {self.called.name}"

    @property
    def nbytes(self) -> int:
        return 0

    @property
    def layers(self) -> int:
        return self.called.layers

    def has(self, contender: str) -> bool:
        return self.called.has(contender)

    def inputs(self, device: str) -> Any:
        return self.called.inputs(device)

    def plait_step(self, x: Any) -> Step:
        return self.called.plait_step(x)

    def peer_step(self, peer: str, x: Any) -> Step:
        return self.called.peer_step(peer, x)

    def expected(self, x: Any, layer: int) -> Sample:
        return self.called.expected(x, layer)

    def sample(self, x: Any, layer: int, result: Any) -> Sample:
        return self.called.sample(x, layer, result)
