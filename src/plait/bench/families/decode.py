"""One token of the delta rule for each request, from raw gates, on a pool: plain, or with a ReplaySSM ring."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

import plait
from plait.bench.families.base import LAYERS, Case, Random, Sample, Step, spread
from plait.core.checks import dtype_name
from plait.reference import decode as reference

SPARE_SLOTS = 3
STATES_IN_ALL_POOLS = 1024  # far more than L2 holds, so layers of a large batch can share pools


class DecodeInputs(NamedTuple):
    qkv: Tensor  # [batch, channels], as the convolution leaves it
    g: Tensor  # [batch, value_heads], or [batch, value_heads * dim] for KDA
    beta: Tensor
    A_log: Tensor
    dt_bias: Tensor
    out: Tensor  # [batch, 1, value_heads, dim]
    slots: Tensor
    pools: list[Tensor]
    rings: list[tuple[Tensor, Tensor, Tensor]]  # one for each pool, or none
    cursors: list[Tensor]  # one for each layer, or none

    def pool(self, layer: int) -> Tensor:
        return self.pools[layer % len(self.pools)]

    def ring(self, layer: int) -> plait.ReplayRing | None:
        return plait.ReplayRing(*self.rings[layer % len(self.rings)], self.cursors[layer]) if self.rings else None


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

    @property
    def family(self) -> str:
        return "replay" if self.ring else "decode"

    @property
    def name(self) -> str:
        return f"{self.rule} B{self.batch} {dtype_name(self.dtype)}"

    @property
    def _gate_shape(self) -> tuple[int, ...]:
        """Of one head's gate."""
        return (self.dim,) if self.rule == "kda" else ()

    @property
    def nbytes(self) -> int:
        state = self.value_heads * self.dim**2 * self.dtype.itemsize
        if not self.ring:
            return 2 * self.batch * state
        gate = self.value_heads * torch.Size(self._gate_shape).numel() * 4
        record = (self.key_heads + self.value_heads) * self.dim * self.dtype.itemsize + gate
        # Over one turn of the ring: a state read at every step, one written, and each record written and read again.
        turn = (self.ring + 1) * state + (self.ring - 1) * record + sum(range(self.ring)) * record
        return self.batch * turn // self.ring

    @property
    def layers(self) -> int:
        return LAYERS

    def has(self, contender: str) -> bool:
        return super().has(contender) and (contender != "helion" or self.rule == "kda")

    def inputs(self, device: str) -> DecodeInputs:
        random, heads, dim, slots = Random(device), self.value_heads, self.dim, self.batch + SPARE_SLOTS
        gates = heads * torch.Size(self._gate_shape).numel()
        pools = range(max(1, min(LAYERS, STATES_IN_ALL_POOLS // self.batch)))
        rings, cursors = [], []
        if self.ring:
            rings = [
                (
                    random.normal(slots, heads, self.ring, dim, dtype=self.dtype),
                    random.normal(slots, self.key_heads, self.ring, dim, dtype=self.dtype) * 0.1,
                    random.uniform(slots, heads, self.ring, *self._gate_shape) * -0.1,
                )
                for _ in pools
            ]
            cursors = [(torch.arange(self.batch, device=device).int() + layer) % self.ring for layer in range(LAYERS)]
        return DecodeInputs(
            qkv=random.normal(self.batch, (2 * self.key_heads + heads) * dim),
            g=random.normal(self.batch, gates),
            beta=random.normal(self.batch, heads),
            A_log=random.uniform(heads),
            dt_bias=random.normal(gates, dtype=torch.float32),
            out=random.normal(self.batch, 1, heads, dim),
            slots=random.permutation(slots)[: self.batch],
            pools=[random.normal(slots, heads, dim, dim, dtype=self.dtype) for _ in pools],
            rings=rings,
            cursors=cursors,
        )

    def gate_by_head(self, g: Tensor) -> Tensor:
        return g.view(self.batch, self.value_heads, *self._gate_shape)

    def _token(self, x: DecodeInputs) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        q, k, v = x.qkv.view(self.batch, -1, self.dim).split([self.key_heads, self.key_heads, self.value_heads], 1)
        return q, k, v, self.gate_by_head(x.g), x.beta

    def plait_step(self, x: DecodeInputs) -> Step:
        token, gate, out = self._token(x), plait.Gate(x.A_log, x.dt_bias), x.out[:, 0]
        return lambda layer: plait.delta_decode(
            *token, x.pool(layer), slots=x.slots, gate=gate, beta_gate="sigmoid", ring=x.ring(layer), out=out
        )

    def _sampled_memory(self, x: DecodeInputs, layer: int) -> tuple[Tensor, plait.ReplayRing | None]:
        """Copies of the sampled requests' states and rings."""
        rows, ring = spread(self.batch), x.ring(layer)
        slots = x.slots[rows]
        return x.pool(layer)[slots], ring and plait.ReplayRing(
            ring.d[slots], ring.k[slots], ring.g[slots], ring.cursor[rows]
        )

    def expected(self, x: DecodeInputs, layer: int) -> Sample:
        q, k, v, g, beta = (tensor[spread(self.batch)] for tensor in self._token(x))
        state, ring = self._sampled_memory(x, layer)
        gate = plait.Gate(x.A_log, x.dt_bias)
        return _parts(
            reference.delta_decode(q, k, v, g, beta, state, gate=gate, beta_gate="sigmoid", ring=ring), state, ring
        )

    def sample(self, x: DecodeInputs, layer: int, result: Tensor) -> Sample:
        return _parts(result.view(self.batch, -1, self.dim)[spread(self.batch)], *self._sampled_memory(x, layer))


def _parts(out: Tensor, state: Tensor, ring: plait.ReplayRing | None) -> Sample:
    parts = {"the output": out, "the state": state}
    if ring:
        at_cursor = (torch.arange(len(out), device=out.device), slice(None), ring.cursor)
        parts |= {f"the ring's {name}": getattr(ring, name)[at_cursor] for name in "dkg"}
    return parts
