"""One token of the delta rule for each request, from raw gates, on a pool: plain, or with a ReplaySSM ring."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

import plait
from plait.bench.families.base import LAYERS, Case, Random, Sample, Step, spread
from plait.bench.peers import PLAIT
from plait.core.checks import dtype_name
from plait.reference import decode as reference

RING = 16
SPARE_SLOTS = 3
STATES_IN_ALL_POOLS = 1024  # far more than L2 holds, so layers of a large batch can share pools
USUAL_VALUE_HEADS = 32  # names leave these out


class DecodeInputs(NamedTuple):
    qkv: Tensor  # [batch, channels]. With drafts, they are the second axis here and in g and beta
    g: Tensor  # [batch, value_heads], or [batch, value_heads * dim] for KDA
    beta: Tensor
    A_log: Tensor
    dt_bias: Tensor
    out: Tensor  # [batch, tokens, value_heads, dim]
    slots: Tensor
    pools: Tensor  # [pools, slots, value_heads, dim, dim]
    rings: list[tuple[Tensor, Tensor, Tensor]]  # one for each pool, or none
    cursors: list[Tensor]  # [slots] for each layer, or none
    lower_bound: float | None

    def pool(self, layer: int) -> Tensor:
        return self.pools[layer % len(self.pools)]

    def ring(self, layer: int) -> plait.ReplayRing | None:
        return plait.ReplayRing(*self.rings[layer % len(self.rings)], self.cursors[layer]) if self.rings else None

    def options(self, **others: Any) -> dict[str, Any]:
        return {"gate": plait.Gate(self.A_log, self.dt_bias, self.lower_bound), "beta_gate": "sigmoid", **others}


class Memory(NamedTuple):
    """Copies of what one layer keeps for the sampled requests."""

    state: Tensor
    ring: plait.ReplayRing | None

    def parts(self, out: Tensor, steps: Tensor | int = 1) -> Sample:
        """Of the ring, only the places that each request's `steps` new records go to."""
        parts = {"the output": out, "the state": self.state}
        if self.ring:
            ages = torch.arange(self.ring.d.shape[2], device=out.device)[:, None] - self.ring.cursor
            new = ((ages >= 0) & (ages < steps)).T
            parts |= {f"the ring's {name}": getattr(self.ring, name).transpose(1, 2)[new] for name in "dkg"}
        return parts


@dataclass(frozen=True)
class DecodeCase(Case[DecodeInputs]):
    """A step returns the output, and updates the layer's pool and ring."""

    rule: Literal["gdn", "kda"]
    key_heads: int
    value_heads: int
    batch: int
    dtype: torch.dtype  # of the pool
    ring: int = 0  # its length, or 0 for plain decode
    dim: int = 128
    lower_bound: float | None = None  # of the gate

    @property
    def family(self) -> str:
        return "replay" if self.ring else "decode"

    @property
    def name(self) -> str:
        heads = f"{self.key_heads}/{self.value_heads}" if self.key_heads != self.value_heads else str(self.value_heads)
        model = self.rule if self.value_heads == USUAL_VALUE_HEADS else f"{self.rule} {heads}"
        return f"{model} B{self.batch} {dtype_name(self.dtype)}"

    @property
    def _gate_shape(self) -> tuple[int, ...]:
        """Of one head's gate."""
        return (self.dim,) if self.rule == "kda" else ()

    @property
    def gate_count(self) -> int:
        return self.value_heads * torch.Size(self._gate_shape).numel()

    @property
    def channels(self) -> int:
        return (2 * self.key_heads + self.value_heads) * self.dim

    @property
    def state_bytes(self) -> int:
        return self.value_heads * self.dim**2 * self.dtype.itemsize

    def record_bytes(self, dtype: torch.dtype) -> int:
        return (self.key_heads + self.value_heads) * self.dim * dtype.itemsize + self.gate_count * 4

    @property
    def nbytes(self) -> int:
        if not self.ring:
            return 2 * self.batch * self.state_bytes
        # Over one turn of the ring: a state read at every step, one written, and each record written and read again.
        records = self.ring - 1 + sum(range(self.ring))
        return self.batch * ((self.ring + 1) * self.state_bytes + records * self.record_bytes(self.dtype)) // self.ring

    @property
    def layers(self) -> int:
        return LAYERS

    def has(self, contender: str) -> bool:
        if self.ring and self.lower_bound is not None:  # SGLang's ring takes only the unbounded gate
            return contender == PLAIT
        return super().has(contender) and (contender != "helion" or self.rule == "kda")

    def inputs(self, device: str) -> DecodeInputs:
        return self.draw(Random(device), LAYERS)

    def draw(self, random: Random, layers: int, *drafts: int) -> DecodeInputs:
        heads, dim, slots, tokens = self.value_heads, self.dim, self.batch + SPARE_SLOTS, (self.batch, *drafts)
        pools, order = max(1, min(layers, STATES_IN_ALL_POOLS // self.batch)), random.permutation(slots)
        rings, cursors = [], []
        if self.ring:
            rings = [
                (
                    random.normal(slots, heads, self.ring, dim, dtype=self.dtype),
                    random.normal(slots, self.key_heads, self.ring, dim, dtype=self.dtype) * 0.1,
                    random.uniform(slots, heads, self.ring, *self._gate_shape) * -0.1,
                )
                for _ in range(pools)
            ]
            # The first request flushes in the last layer, where the check looks.
            cursors = [(order.argsort().int() + layer - layers) % self.ring for layer in range(layers)]
        return DecodeInputs(
            qkv=random.normal(*tokens, self.channels),
            g=random.normal(*tokens, self.gate_count),
            beta=random.normal(*tokens, heads),
            A_log=random.uniform(heads),
            dt_bias=random.normal(self.gate_count, dtype=torch.float32),
            out=random.normal(self.batch, *drafts or (1,), heads, dim),
            slots=order[: self.batch],
            pools=random.normal(pools, slots, heads, dim, dim, dtype=self.dtype),
            rings=rings,
            cursors=cursors,
            lower_bound=self.lower_bound,
        )

    def gate_by_head(self, g: Tensor) -> Tensor:
        return g.unflatten(-1, (self.value_heads, *self._gate_shape))

    def tokens(self, x: DecodeInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        q, k, v = x.qkv.unflatten(-1, (-1, self.dim)).split([self.key_heads, self.key_heads, self.value_heads], -2)
        return q, k, v, self.gate_by_head(x.g), x.beta

    def sampled_tokens(self, x: DecodeInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        rows = spread(self.batch)
        return self.tokens(x._replace(qkv=x.qkv[rows], g=x.g[rows], beta=x.beta[rows]))

    def sampled_memory(self, x: DecodeInputs, layer: int) -> Memory:
        slots, ring = x.slots[spread(self.batch)], x.ring(layer)
        return Memory(
            x.pool(layer)[slots],
            ring and plait.ReplayRing(ring.d[slots], ring.k[slots], ring.g[slots], ring.cursor[slots]),
        )

    def plait_step(
        self, x: DecodeInputs, convs: list[plait.Conv] | None = None, norm: plait.Norm | None = None
    ) -> Step:
        # Views are made here, or they would count as the call's time on the host.
        token, options = self.tokens(x), x.options(slots=x.slots, norm=norm, out=x.out[:, 0])
        layers = [(x.pool(layer), x.ring(layer), convs[layer] if convs else None) for layer in range(LAYERS)]

        def step(layer: int) -> Tensor:
            pool, ring, conv = layers[layer]
            return plait.delta_decode(*token, pool, ring=ring, conv=conv, **options)

        return step

    def expected(self, x: DecodeInputs, layer: int, **options: Any) -> Sample:
        tokens, memory = self.sampled_tokens(x), self.sampled_memory(x, layer)
        return memory.parts(reference.delta_decode(*tokens, memory.state, **x.options(ring=memory.ring, **options)))

    def sample(self, x: DecodeInputs, layer: int, result: Tensor) -> Sample:
        return self.sampled_memory(x, layer).parts(result.view(self.batch, -1, self.dim)[spread(self.batch)])
