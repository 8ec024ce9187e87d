"""A stack's prefill, decode, verify and commit at fixed shapes, each of which a GPU captures once and then replays.

The linear layers are the demo's. Its attention sizes tensors on the host, so that is done here with padding instead.
"""

import math
from itertools import accumulate

import numpy as np
import torch

import plait
from plait.cli.demo import mixers
from plait.cli.demo.memory import PAGE_SIZE
from tests.soak.stacks import LATENT, ROPE, LatentLayer
from tests.soak.taps import Recording

DRAFTS = 8


def stored(layer, k, v):
    """The k and v of the caches."""
    return k.split([LATENT, ROPE], -1)[::-1] if isinstance(layer, LatentLayer) else (k, v)


def _paged(layer, q, *cache, **options):
    """Every call has the same options, since each set compiles its own kernels."""
    qv, q = q.split([LATENT, ROPE], -1) if isinstance(layer, LatentLayer) else (None, q)
    return plait.paged_attention(q, *cache, qv=qv, causal=True, return_lse=True, **options)


class _Appending:
    def _append(self, layer, k, v):
        """Returns the lengths afterwards."""
        batch = self._batch
        plait.append_kv(*stored(layer, k, v), *self._cache, batch.past, cu_seqlens=batch.cu_seqlens)
        return batch.past + batch.cu_seqlens.diff()


class _Prefill(_Appending, mixers.Prefill):
    def attend(self, layer, q, k, v):
        return _paged(layer, q, *self._cache, self._append(layer, k, v), cu_seqlens_q=self._batch.cu_seqlens)[0]


class _Decode(_Appending, mixers.Decode):
    def attend(self, layer, q, k, v):
        return _paged(layer, q[:, None], *self._cache, self._append(layer, k, v))[0][:, 0]


class _Verify(mixers.Verify):
    """Each request has a tree of its own. `ancestors` [all drafts, PAGE_SIZE] starts with the rows of each path."""

    def __init__(self, memory, batch, parents, ancestors, depths):
        mixers.Phase.__init__(self, plait, memory, batch)
        self._parents, self._ancestors, self._depths, self._drafts = parents, ancestors, depths, {}

    def attend(self, layer, q, k, v):
        """Each draft is a request of its own twice: on the cached tokens, and on a page that holds its path."""
        self._layer, self._k, self._v, batch = layer, k, v, self._batch
        table, past = (
            x[:, None].expand(-1, DRAFTS, *x.shape[1:]).flatten(0, 1) for x in (batch.page_table, batch.past)
        )
        before = _paged(layer, q[:, None], *self._memory.kv, table, past)
        pages = torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None].repeat(1, 2)
        own = _paged(layer, q[:, None], *stored(layer, k[self._ancestors], v[self._ancestors]), pages, self._depths)
        return plait.merge_attention(*zip(before, own, strict=True))[0][:, 0]

    def commit(self, last, rows, cu_seqlens):
        self._commit_states(last)
        accepted = stored(self._layer, self._k[rows], self._v[rows])
        plait.append_kv(*accepted, *self._cache, self._batch.past, cu_seqlens=cu_seqlens)


class _Pass:
    """`step` takes int32 tensors, which `fields` gives as name=(what pads it, *its shape)."""

    def __init__(self, device, step, **fields):
        self._step, self._graph, self._pads = step, None, {name: pad for name, (pad, *_) in fields.items()}
        sizes = [-(-math.prod(shape) // 4) * 4 for _, *shape in fields.values()]  # each starts at 16 bytes
        self._host = torch.zeros(sum(sizes), dtype=torch.int32)
        self._device = torch.zeros_like(self._host, device=device)

        def cut(memory):
            parts = zip(fields.items(), memory.split(sizes), strict=True)
            return {name: part[: math.prod(shape)].view(shape) for (name, (_, *shape)), part in parts}

        self._staged, self._inputs = {name: x.numpy() for name, x in cut(self._host).items()}, cut(self._device)
        self()  # all padding, which compiles the kernels and touches no slot
        if device.type == "cuda":
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph):
                self._result = step(**self._inputs)
            self()

    def __call__(self, **values):
        for name, staged in self._staged.items():
            given = values.get(name, [])
            staged[len(given) :] = given[-1] if name == "cu_seqlens" and given else self._pads[name]
            if len(given):
                staged[: len(given)] = given
        self._device.copy_(self._host)
        if self._graph is None:
            return self._step(**self._inputs)
        self._graph.replay()
        return self._result


def path_to(parents, draft):
    return [] if draft < 0 else [*path_to(parents, parents[draft]), draft]


class Passes:
    """Requests have a `slot`, `pages` and the `tokens` so far. A forward pass returns its record: see `taps`."""

    def __init__(self, stack, memory, traffic):
        self._stack, self._memory, self._width = stack, memory, traffic.longest // PAGE_SIZE
        self.bad_logits = torch.zeros((), dtype=torch.int64, device=stack.device)  # of any row, sampled or not
        device, drafts = stack.device, traffic.verify_rows * DRAFTS
        self._prefill = _Pass(device, self._run_prefill, **self._fields(traffic.prefill_rows, traffic.prefill_tokens))
        self._decode = _Pass(device, self._run_decode, **self._fields(traffic.slots, traffic.slots))
        trees = {
            "parents": (-1, traffic.verify_rows, DRAFTS),
            "ancestors": (0, drafts, PAGE_SIZE),
            "depths": (0, drafts),
        }
        self._verify = _Pass(device, self._run_verify, **self._fields(traffic.verify_rows, drafts), **trees)
        accepted = {"last": (-1, traffic.verify_rows), "rows": (0, drafts), "cu_seqlens": (0, traffic.verify_rows + 1)}
        self._commit = _Pass(device, lambda **inputs: self._verified.commit(**inputs), **accepted)

    def _fields(self, rows, tokens):
        batch = {"cu_seqlens": (0, rows + 1), "slots": (-1, rows), "page_table": (-1, rows, self._width)}
        return batch | {"past": (0, rows), "tokens": (0, tokens)}

    def _forward(self, tokens, phase):
        recording = Recording(phase)
        self.bad_logits += (~self._stack.logits(tokens, recording, torch.bfloat16).isfinite()).sum()
        return recording.record()

    def _run_prefill(self, tokens, **batch):
        return self._forward(tokens, _Prefill(plait, self._memory, mixers.Batch(**batch, any_past=True)))

    def _run_decode(self, tokens, **batch):
        record = self._forward(tokens, _Decode(plait, self._memory, mixers.Batch(**batch, any_past=True)))
        self._memory.advance(batch["slots"])
        return record

    def _run_verify(self, tokens, parents, ancestors, depths, **batch):
        self._verified = _Verify(self._memory, mixers.Batch(**batch, any_past=True), parents, ancestors, depths)
        return self._forward(tokens, self._verified)

    def _batch(self, requests, pieces):
        table = np.full((len(requests), self._width), -1, np.int32)
        for row, request in zip(table, requests, strict=True):
            row[: len(request.pages)] = request.pages
        return {
            "cu_seqlens": [0, *accumulate(map(len, pieces))],
            "slots": [request.slot for request in requests],
            "page_table": table,
            "past": [len(request.tokens) for request in requests],
            "tokens": [token for piece in pieces for token in piece],
        }

    def prefill(self, requests, pieces):
        return self._prefill(**self._batch(requests, pieces))

    def decode(self, requests, pieces):
        return self._decode(**self._batch(requests, pieces))

    def verify(self, requests, pieces, trees):
        paths = [
            [number * DRAFTS + at for at in path_to(parents, draft)]
            for number, parents in enumerate(trees)
            for draft in range(DRAFTS)
        ]
        ancestors, depths = [path + [0] * (PAGE_SIZE - len(path)) for path in paths], list(map(len, paths))
        return self._verify(**self._batch(requests, pieces), parents=trees, ancestors=ancestors, depths=depths)

    def commit(self, paths):
        """Of the latest verify's requests."""
        rows = [number * DRAFTS + draft for number, path in enumerate(paths) for draft in path]
        last = [path[-1] if path else -1 for path in paths]
        self._commit(last=last, rows=rows, cu_seqlens=[0, *accumulate(map(len, paths))])
