"""Delta-rule prefill of packed sequences, with an fp32 state in and out, from raw q, k and gates."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

import plait
from plait.bench.families.base import Case, Random, Sample, Step, spread
from plait.reference import delta as reference

LOWER_BOUND = -5.0
GDN_DECAY_RATES = (1e-4, 0.03, 0.5)  # a third of the heads hardly forget, as trained heads do
STRONG_DECAY = 20.0  # for each token: the most that plait promises to be accurate on
STRONG_CHANNELS = slice(None, None, 8)  # spread out, so that no tile of channels escapes them
REFERENCE_TOKENS = 128
PIECE_TOKENS = 1024
END_TOKENS = 16
CHUNK = 64


class PrefillInputs(NamedTuple):
    q: Tensor  # [1, tokens, key_heads, dim]
    k: Tensor
    v: Tensor
    g: Tensor  # raw if there is a `gate`, like beta
    beta: Tensor
    state: Tensor
    cu_seqlens: Tensor
    slots: Tensor
    gate: plait.Gate | None

    def options(self) -> dict[str, Any]:
        return {"gate": self.gate, "beta_gate": "sigmoid" if self.gate else None}


def _in_pieces(
    tokens: Sequence[Tensor], state: Tensor, lengths: Sequence[int], options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The `torch` backend's output and final states, without its Python step for each chunk of a long sequence.

    Pieces of the sequences run side by side. A piece's results are affine in the state that enters it, and extra
    state rows, which start as the identity and are written no values, give the linear part exactly.
    """
    q, k, v, g, beta = tokens
    heads, dim = v.shape[2:]
    pieces = [
        (sequence, min(PIECE_TOKENS, length - done))
        for sequence, length in enumerate(lengths)
        for done in range(0, length, PIECE_TOKENS)
    ]
    sizes = [size for _, size in pieces]
    cu_seqlens = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=v.device)
    maps = pad(torch.eye(dim, device=v.device), (0, 0, dim, 0)).repeat(len(pieces), heads, 1, 1)
    with plait.use_backend("torch"):
        wide = plait.delta_prefill(q, k, pad(v, (0, dim)), g, beta, maps, cu_seqlens=cu_seqlens, **options)
    outs, state = [], state.clone()
    for (sequence, _), piece, state_map in zip(pieces, wide[0].split(sizes), maps, strict=True):
        (own, reads), (written, kept) = piece.split(dim, -1), state_map.split(dim, -2)
        outs.append(own + torch.einsum("thk,hvk->thv", reads, state[sequence]))
        state[sequence] = written + state[sequence] @ kept
    return torch.cat(outs)[None], state


@dataclass(frozen=True)
class PrefillCase(Case[PrefillInputs]):
    """A step returns `(out, final states)`."""

    rule: Literal["gdn", "kda"]
    key_heads: int
    value_heads: int
    lengths: tuple[int, ...]
    dim: int = 128
    gate: Literal["bounded", "unbounded", "unbounded strong", "no decay"] = "bounded"  # the unbounded ones are KDA's
    label: str = "mixed"  # stands for unequal lengths in the name

    @property
    def family(self) -> str:
        return f"{self.rule}-prefill"

    @property
    def name(self) -> str:
        heads = f"{self.key_heads}/{self.value_heads}" if self.rule == "gdn" else f"{self.value_heads}"
        batch = self.label if len(set(self.lengths)) > 1 else f"{len(self.lengths)}x{self.lengths[0]}"
        return f"{heads} {batch}" if self.gate == "bounded" else f"{heads} {batch} {self.gate}"

    @property
    def has_lower_bound(self) -> bool:
        return self.rule == "kda" and not self.gate.startswith("unbounded")

    @property
    def nbytes(self) -> int:
        rows = 2 * self.key_heads + (3 if self.rule == "kda" else 2) * self.value_heads
        return sum(self.lengths) * rows * self.dim * 2 + 2 * len(self.lengths) * self.value_heads * self.dim**2 * 4

    @property
    def flops(self) -> int:
        # For each token and head: three products with the state, and four within the chunk.
        return sum(self.lengths) * self.value_heads * 2 * self.dim * (3 * self.dim + 4 * CHUNK)

    @property
    def qkv_bytes(self) -> int:
        return sum(self.lengths) * (2 * self.key_heads + self.value_heads) * self.dim * 2

    def inputs(self, device: str) -> PrefillInputs:
        random, tokens, heads, dim = Random(device), sum(self.lengths), self.value_heads, self.dim
        q, k, v = (random.normal(1, tokens, count, dim) for count in (self.key_heads, self.key_heads, heads))
        state = random.normal(len(self.lengths), heads, dim, dim, dtype=torch.float32)
        if self.rule == "gdn":
            g, beta = random.normal(1, tokens, heads), random.uniform(1, tokens, heads)
            A_log = torch.tensor(GDN_DECAY_RATES, device=device).repeat(heads)[:heads].log()
            dt_bias = torch.zeros_like(A_log)
            if self.gate == "no decay":
                dt_bias, beta = dt_bias - 30, beta / 10  # writing erases too, so a state lasts only if beta is small
            beta = beta.logit(1e-6).to(v.dtype)
        else:
            g, beta = random.normal(1, tokens, heads, dim), random.normal(1, tokens, heads)
            A_log, dt_bias = random.uniform(heads), random.normal(heads * dim, dtype=torch.float32) - 3
            if self.gate == "unbounded strong":
                # The bias alone gives the strongest decay, and the raw gate only ever weakens it.
                dt_bias.view(heads, dim)[:, STRONG_CHANNELS] = STRONG_DECAY / A_log.exp()[:, None]
                g[..., STRONG_CHANNELS].abs_().neg_()
            elif self.gate == "no decay":
                dt_bias, beta = dt_bias - 30, beta - 3
        gate = plait.Gate(A_log, dt_bias, LOWER_BOUND if self.has_lower_bound else None)
        cu_seqlens = torch.tensor([0, *accumulate(self.lengths)], dtype=torch.int32, device=device)
        slots = torch.arange(len(self.lengths), dtype=torch.int32, device=device)
        return PrefillInputs(q, k, v, g, beta, state, cu_seqlens, slots, gate)

    def peer_inputs(self, x: PrefillInputs) -> PrefillInputs:
        """GDN's peers take final gates."""
        if self.rule == "kda":
            return x
        A_log, dt_bias, _ = x.options()["gate"]
        return x._replace(g=-A_log.exp() * softplus(x.g + dt_bias), beta=x.beta.float().sigmoid(), gate=None)

    def plait_step(self, x: PrefillInputs) -> Step:
        return lambda layer: (
            plait.delta_prefill(*x[:6], cu_seqlens=x.cu_seqlens, slots=x.slots, **x.options()),
            x.state,
        )

    def expected(self, x: PrefillInputs, layer: int) -> Sample:
        """The reference takes a Python step for each token, so it gives only the start. The fp32 `torch` backend,
        which the tests hold to the reference, gives the rest."""
        keys, values = self.sampled_heads()
        tokens = [t[:, :, keys].float() for t in (x.q, x.k)] + [t[:, :, values].float() for t in (x.v, x.g, x.beta)]
        state, options = x.state[:, values], x.options()
        A_log, dt_bias, lower_bound = options["gate"]
        options["gate"] = plait.Gate(A_log[values], dt_bias.view(x.g.shape[2:])[values], lower_bound)
        q, k, v, g, beta = (t[:, : self._start] for t in tokens)
        start = reference.delta_prefill(q, k, v, g, beta, state[:1].clone(), **options)
        return self._parts(*_in_pieces(tokens, state, self.lengths, options)) | {"the start": start}

    def sample(self, x: PrefillInputs, layer: int, result: tuple[Tensor, Tensor]) -> Sample:
        _, values = self.sampled_heads()
        out, state = result
        return self._parts(out.view_as(x.v)[:, :, values], state[:, values])

    def sampled_heads(self) -> tuple[list[int], list[int]]:
        """A few key heads, and the value heads that use them."""
        group, keys = self.value_heads // self.key_heads, spread(self.key_heads)
        return keys, [key * group + member for key in keys for member in range(group)]

    @property
    def _start(self) -> int:
        return min(REFERENCE_TOKENS, self.lengths[0])

    def _parts(self, out: Tensor, state: Tensor) -> Sample:
        # Apart, since a few wrong tokens would be lost in the norm of a long output.
        ends = torch.cat([sequence[:, -END_TOKENS:] for sequence in out.split(list(self.lengths), 1)], 1)
        return {"the start": out[:, : self._start], "the output": out, "the end": ends, "the final state": state}
