"""The ways to run a stack: a batch on a state pool and a paged cache, or one whole request through the reference."""

from itertools import accumulate
from typing import Any, NamedTuple

from torch import Tensor

from plait import Drafts, Norm, reference
from plait.cli.demo.memory import Memory
from plait.cli.demo.stacks import AttentionLayer, DeltaLayer


class Batch(NamedTuple):
    cu_seqlens: Tensor
    slots: Tensor
    page_table: Tensor
    past: Tensor  # how many tokens of each request came before this batch
    any_past: bool


class Phase:
    def __init__(self, ops: Any, memory: Memory, batch: Batch) -> None:
        self.ops, self._memory, self._batch = ops, memory, batch
        self._cache = *memory.kv, batch.page_table

    def _layer_options(self, layer: DeltaLayer) -> dict[str, Any]:
        kept = {"conv": self._memory.conv[layer], "ring": self._memory.ring.get(layer)}
        return {"slots": self._batch.slots, "gate": layer.gate, "beta_gate": "sigmoid", **kept}

    def _with_past(self, q: Tensor, out: Tensor, lse: Tensor) -> Tensor:
        """Adds the cached tokens to an attention over new ones."""
        batch = self._batch
        past = self.ops.paged_attention(q, *self._cache, batch.past, cu_seqlens_q=batch.cu_seqlens, return_lse=True)
        return self.ops.merge_attention([past[0], out], [past[1], lse])[0]


class Prefill(Phase):
    """A piece of each request's prompt."""

    def delta(self, layer: DeltaLayer, qkv: Tensor, g: Tensor, beta: Tensor, norm: Norm) -> Tensor:
        batch, memory = self._batch, self._memory
        pool = {"cu_seqlens": batch.cu_seqlens, "slots": batch.slots, "has_state": batch.past > 0}
        qkv = self.ops.causal_conv(qkv, layer.conv_weight, None, memory.conv[layer].state, **pool)
        out = self.ops.delta_prefill(
            *layer.heads(qkv), g, beta, memory.state[layer], gate=layer.gate, beta_gate="sigmoid", **pool
        )
        return self.ops.gated_norm(out, norm.z, norm.weight, activation=norm.activation)

    def attend(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        packed = self._batch.cu_seqlens
        out, lse = self.ops.attention(q, k, v, cu_seqlens_q=packed, cu_seqlens_k=packed, causal=True, return_lse=True)
        if self._batch.any_past:
            out = self._with_past(q, out, lse)
        self.ops.append_kv(k, v, *self._cache, self._batch.past, cu_seqlens=packed)
        return out


class Decode(Phase):
    """One token of each request. A linear layer is one launch."""

    def delta(self, layer: DeltaLayer, qkv: Tensor, g: Tensor, beta: Tensor, norm: Norm) -> Tensor:
        state = self._memory.state[layer]
        return self.ops.delta_decode(*layer.heads(qkv), g, beta, state, norm=norm, **self._layer_options(layer))

    def attend(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        past = self._batch.past
        self.ops.append_kv(k[:, None], v[:, None], *self._cache, past)
        return self.ops.paged_attention(q[:, None], *self._cache, past + 1, causal=True)[:, 0]


class Verify(Phase):
    """The same tree of drafts for each request, given by the path to each draft. Nothing is kept until `commit`."""

    def __init__(self, ops: Any, memory: Memory, batch: Batch, paths: list[list[int]]) -> None:
        super().__init__(ops, memory, batch)
        self._paths, self._requests = paths, len(batch.slots)
        self._parents = memory.ints([[-1, *path][-2] for path in paths]).expand(self._requests, -1)
        self._drafts: dict[DeltaLayer, Drafts] = {}

    def delta(self, layer: DeltaLayer, qkv: Tensor, g: Tensor, beta: Tensor, norm: Norm) -> Tensor:
        # Dense, as the Hopper kernel takes them.
        *tokens, z = (x.unflatten(0, self._parents.shape) for x in (*layer.heads(qkv), g, beta, norm.z))
        options = {"parents": self._parents, "norm": norm._replace(z=z), **self._layer_options(layer)}
        out, self._drafts[layer] = self.ops.delta_verify(*tokens, self._memory.state[layer], **options)
        return out.flatten(0, 1)

    def _gather(self, paths: list[tuple[int, list[int]]]) -> tuple[Tensor, Tensor, Tensor]:
        """The packed k and v of each (request, path), and their boundaries."""
        rows = [request * len(self._paths) + draft for request, path in paths for draft in path]
        return self._k[rows], self._v[rows], self._memory.ints([0, *accumulate(len(path) for _, path in paths)])

    def attend(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Attention has no tree mask, so each draft is a sequence of its own, with its path for keys."""
        self._k, self._v = k, v
        k, v, bounds = self._gather([(request, path) for request in range(self._requests) for path in self._paths])
        singles = self._memory.ints(list(range(len(q) + 1)))
        out, lse = self.ops.attention(q, k, v, cu_seqlens_q=singles, cu_seqlens_k=bounds, causal=True, return_lse=True)
        return self._with_past(q, out, lse)

    def _commit_states(self, last: Tensor) -> None:
        memory, slots = self._memory, self._batch.slots
        for layer, drafts in self._drafts.items():
            kept = {"ring": memory.ring.get(layer), "conv_state": memory.conv[layer].state}
            self.ops.delta_commit(memory.state[layer], drafts, last, slots=slots, **kept)
        memory.advance(slots, drafts=drafts, last=last)  # every layer's drafts have the same paths

    def commit(self, accepted: list[list[int]]) -> None:
        self._commit_states(self._memory.ints([path[-1] if path else -1 for path in accepted]))
        k, v, bounds = self._gather(list(enumerate(accepted)))
        self.ops.append_kv(k, v, *self._cache, self._batch.past, cu_seqlens=bounds)


class Alone:
    """All of one request's tokens at once, through the reference: no pool, pages or ring."""

    ops: Any = reference

    def delta(self, layer: DeltaLayer, qkv: Tensor, g: Tensor, beta: Tensor, norm: Norm) -> Tensor:
        q, k, v = layer.heads(reference.causal_conv(qkv[None], layer.conv_weight))
        out = reference.delta_prefill(q, k, v, g[None], beta[None], gate=layer.gate, beta_gate="sigmoid")[0]
        return reference.gated_norm(out, norm.z, norm.weight, activation=norm.activation)

    def attend(self, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return reference.attention(q[None], k[None], v[None], causal=True)[0]
