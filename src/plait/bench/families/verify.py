"""Speculative decoding: a chain or tree of drafts for each request, then a commit of the accepted path."""

from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

import plait
from plait.bench.families.base import LAYERS, Case, Random, Sample, Step, TwoPasses, spread
from plait.bench.families.decode import STATES_IN_ALL_POOLS, DecodeCase, DecodeInputs
from plait.bench.peers import PLAIT
from plait.reference import decode as reference

SNAPSHOTS_IN_ALL_LAYERS = 4096  # a peer keeps a state for each draft, and this many take 8 GiB


class VerifyInputs(NamedTuple):
    bare: DecodeInputs
    parents: Tensor | None  # [batch, drafts], for a tree
    last: Tensor  # [batch], the last accepted draft


@dataclass(frozen=True)
class VerifyCase(Case[VerifyInputs]):
    """A step returns every draft's output, and moves the layer's pool or ring on by the accepted ones."""

    bare: DecodeCase  # one token on the same pool
    parents: tuple[int, ...]  # of each draft, with -1 for the first

    @property
    def family(self) -> str:
        return "verify"

    @property
    def drafts(self) -> int:
        return len(self.parents)

    @property
    def _is_chain(self) -> bool:
        return self.parents == tuple(range(-1, self.drafts - 1))

    @property
    def name(self) -> str:
        shape = "chain" if self._is_chain else "tree"
        return f"{self.bare.name} {shape}{self.drafts}" + (" ring" if self.bare.ring else "")

    def accepted(self) -> list[tuple[int, int]]:
        """For each request (how many drafts, the last of them). Counts take turns, from the tree's depth down to 1."""
        depths = {-1: 0}
        for draft, parent in enumerate(self.parents):
            depths[draft] = depths[parent] + 1
        deepest = max(depths.values())
        levels = [[draft for draft in depths if depths[draft] == depth] for depth in range(deepest, 0, -1)]
        turns = [divmod(request, deepest) for request in range(self.bare.batch)]
        return [(deepest - level, levels[level][turn % len(levels[level])]) for turn, level in turns]

    def _memory_bytes(self, cursor: int, count: int) -> int:
        """What one request's verify and commit move to and from the pool and the ring."""
        record = self.bare.record_bytes(self.bare.dtype)
        read = self.bare.state_bytes + cursor * record
        return read + (count * record if cursor + count < self.bare.ring else read + self.bare.state_bytes)

    @property
    def nbytes(self) -> int:
        bare, cursors = self.bare, range(self.bare.ring or 1)
        token = (bare.channels + bare.gate_count + bare.value_heads * (1 + bare.dim)) * torch.bfloat16.itemsize
        # Verify writes a record for each draft, and the commit reads those of the accepted ones.
        records = sum(self.drafts + count for count, _ in self.accepted()) * bare.record_bytes(torch.float32)
        memory = sum(fmean(self._memory_bytes(cursor, count) for cursor in cursors) for count, _ in self.accepted())
        return bare.batch * self.drafts * token + records + round(memory)

    @property
    def layers(self) -> int:
        """No two share a pool, as all are verified before any is committed."""
        return max(1, min(LAYERS, min(STATES_IN_ALL_POOLS, SNAPSHOTS_IN_ALL_LAYERS // self.drafts) // self.bare.batch))

    def has(self, contender: str) -> bool:
        return super().has(contender) and (contender == PLAIT or not self.bare.ring)

    def inputs(self, device: str) -> VerifyInputs:
        parents, last = (
            torch.tensor(values, dtype=torch.int32, device=device)
            for values in ([self.parents] * self.bare.batch, [draft for _, draft in self.accepted()])
        )
        x = self.bare.draw(Random(device), self.layers, self.drafts)
        return VerifyInputs(x, None if self._is_chain else parents, last)

    def plait_step(self, x: VerifyInputs) -> Step:
        bare, tokens = x.bare, self.bare.tokens(x.bare)
        options = bare.options(parents=x.parents, slots=bare.slots, out=bare.out)
        drafts: dict[int, plait.Drafts] = {}

        def verify(layer: int) -> Tensor:
            out, drafts[layer] = plait.delta_verify(
                *tokens, bare.pool(layer), ring=bare.ring(layer), drafts=drafts.get(layer), **options
            )
            return out

        def commit(layers: range) -> None:
            for layer in layers:
                plait.delta_commit(bare.pool(layer), drafts[layer], x.last, slots=bare.slots, ring=bare.ring(layer))

        return TwoPasses(verify, commit)

    def _sampled_counts(self, x: VerifyInputs) -> Tensor:
        return x.last.new_tensor([count for count, _ in self.accepted()])[spread(self.bare.batch)]

    def expected(self, x: VerifyInputs, layer: int) -> Sample:
        rows, memory = spread(self.bare.batch), self.bare.sampled_memory(x.bare, layer)
        options = x.bare.options(parents=None if x.parents is None else x.parents[rows], ring=memory.ring)
        out, drafts = reference.delta_verify(*self.bare.sampled_tokens(x.bare), memory.state, **options)
        reference.delta_commit(memory.state, drafts, x.last[rows], ring=memory.ring)
        return memory.parts(out, self._sampled_counts(x))

    def sample(self, x: VerifyInputs, layer: int, result: Tensor) -> Sample:
        return self.bare.sampled_memory(x.bare, layer).parts(result[spread(self.bare.batch)], self._sampled_counts(x))
