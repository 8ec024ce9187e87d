"""The models and clusters of the projection."""

from dataclasses import dataclass
from typing import Literal

import torch

from plait.distributed import layouts
from plait.distributed.requests import Requests

TOKENS = 1 << 20


@dataclass(frozen=True)
class Model:
    name: str
    linear_layers: int
    rule: Literal["gdn", "kda"]
    key_heads: int
    value_heads: int
    gate: Literal["bounded", "unbounded"]  # KDA's
    attention_layers: int
    attention: tuple[int, int, int, int]  # heads, KV heads, head size and value head size
    dim: int = 128


@dataclass(frozen=True)
class Cluster:
    """The link's figures are assumptions."""

    ranks: int
    gigabytes_per_s: float  # that each GPU sends, and at the same time receives
    round_us: float  # that an exchange takes besides

    def exchange_ms(self, nbytes: int) -> float:
        return self.round_us / 1e3 + nbytes / self.gigabytes_per_s / 1e6


@dataclass(frozen=True)
class Setting:
    """One prompt in zigzag shards. The tokens are a multiple of twice the ranks, which are at least three."""

    model: Model
    cluster: Cluster
    tokens: int
    device: str

    @property
    def shard(self) -> int:
        return self.tokens // self.cluster.ranks

    @property
    def middle(self) -> int:
        """The rank whose work is timed."""
        return self.cluster.ranks // 2

    @property
    def pieces(self) -> layouts.Pieces:
        return layouts.zigzag([self.tokens], self.cluster.ranks)

    def requests(self) -> list[Requests]:
        """Each rank's."""
        pieces, device = self.pieces, torch.device(self.device)
        return [Requests([self.tokens], pieces, rank, 1, device) for rank in range(self.cluster.ranks)]


MODELS = (
    Model("Qwen3.5-35B-A3B", 30, "gdn", 16, 32, "bounded", 10, (16, 2, 256, 256)),
    Model("Kimi Linear 48B-A3B", 20, "kda", 32, 32, "unbounded", 7, (32, 32, 192, 128)),
    Model("Kimi K3", 69, "kda", 96, 96, "bounded", 24, (96, 96, 192, 128)),
)
CLUSTERS = (Cluster(8, 300, 20), Cluster(64, 40, 100))
