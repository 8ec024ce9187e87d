"""Runs a plan's launches, merges their results in fp32, and rounds once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from plait.distributed.joining import joining_backend
from plait.distributed.ring.plan import Launch
from plait.softmax.ops import attention, merge_attention

_NEW, _TOTAL = 0, 1  # the two parts of every merge


class Accumulator:
    """Activations are [batch, tokens, heads, dim]. `out` and `lse` are complete once all `launches` have been added."""

    def __init__(
        self,
        q: Tensor,
        qv: Tensor | None,
        sinks: Tensor | None,
        options: dict[str, Any],
        launches: Sequence[Launch],
        out: Tensor,
    ) -> None:
        self._q, self._qv, self._sinks, self._options, self._out = q, qv, sinks, options, out
        self._last = launches[-1] if launches else None
        batch, tokens, heads, _ = out.shape
        self._lses = out.new_empty((2, batch, heads, tokens), dtype=torch.float32)
        # Stacked from the start, since a merge would copy parts that came apart.
        merges = any(not launch.opens for launch in launches)
        self._outs = out.new_empty((2, *out.shape), dtype=torch.float32) if merges else None

    @property
    def lse(self) -> Tensor:
        return self._lses[_TOTAL]

    def _attend(self, launch: Launch, k: Tensor, v: Tensor, out: Tensor, lse: Tensor) -> None:
        batch = 0 if launch.lengths else slice(None)
        queries, keys = (batch, launch.queries), (batch, launch.keys)
        _, lse[batch, :, launch.queries] = attention(
            self._q[queries],
            k[keys],
            v[keys],
            qv=None if self._qv is None else self._qv[queries],
            sinks=self._sinks if launch.opens else None,
            window=launch.window,
            return_lse=True,
            out=out[queries],
            **launch.lengths,
            **self._options,
        )

    def add(self, launch: Launch, k: Tensor, v: Tensor) -> None:
        if self._outs is None:
            self._attend(launch, k, v, self._out, self.lse)
            return
        part, total, rows = _TOTAL if launch.opens else _NEW, self._outs[_TOTAL], launch.queries
        self._attend(launch, k, v, self._outs[part], self._lses[part])
        if launch.opens:
            return
        merged = self._out if launch is self._last else total
        with joining_backend():
            _, self.lse[..., rows] = merge_attention(self._outs[:, :, rows], self._lses[..., rows], out=merged[:, rows])
        if launch is self._last:
            for rest in (slice(rows.start), slice(rows.stop, None)):
                self._out[:, rest] = total[:, rest]
