"""Records what goes into and out of a stack's mixers, and later follows one request's record with the reference.

The reference goes on from each recorded value and not from its own, so no layer inherits another's rounding.
"""

from types import SimpleNamespace

import torch

from plait.cli.demo.mixers import Alone
from plait.cli.demo.probes import relative_error

_WINDOW = 8  # tokens that are compared together. A whole request would hide one bad step


class _Tapped:
    """Mixers whose inputs and outputs pass through `_tap`."""

    def __init__(self, mixers):
        self._mixers = mixers
        self.ops = SimpleNamespace(attn_residual=self._attn_residual)

    def _attn_residual(self, *arguments, **options):
        return self._tap("attn_residual", self._mixers.ops.attn_residual(*arguments, **options))

    def delta(self, layer, qkv, g, beta, norm):
        qkv, g, beta, z = (self._tap(None, x) for x in (qkv, g, beta, norm.z))
        return self._tap("the delta rule", self._mixers.delta(layer, qkv, g, beta, norm._replace(z=z)))

    def attend(self, layer, q, k, v):
        return self._tap("attention", self._mixers.attend(layer, *(self._tap(None, x) for x in (q, k, v))))


class Recording(_Tapped):
    def __init__(self, mixers):
        super().__init__(mixers)
        self._seen = []

    def _tap(self, name, x):
        self._seen.append(x.flatten(1))
        return x

    def record(self):
        """A row for each token."""
        return torch.cat(self._seen, 1)


class _Following(_Tapped):
    def __init__(self, record):
        super().__init__(Alone())
        self._rest, self.errors = record, []

    def _tap(self, name, x):
        width = x[0].numel()
        served, self._rest = self._rest[:, :width].float().view(x.shape), self._rest[:, width:]
        if name is not None:
            starts = [*range(0, len(x) - _WINDOW, _WINDOW), max(len(x) - _WINDOW, 0)]
            self.errors += [
                (relative_error(served[at : at + _WINDOW], x[at : at + _WINDOW]), name, at) for at in starts
            ]
        return served


def worst_error(stack, tokens, record):
    """(the relative error, the mixer, the first token of the window) over a request's whole life"""
    following = _Following(record)
    stack.logits(tokens, following, torch.float32)  # for the projections. The reference is float64 anyway
    return max(following.errors)
