"""Stand-ins for the `plait` module that check or time every call on its way through."""

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

import plait
from plait import reference
from plait.core.op import record_choices
from plait.core.trees import tensors_in


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative L2 error. It is infinite unless integers, NaNs and infinities match exactly."""
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else math.inf
    actual, expected = actual.double(), expected.double()
    finite = expected.isfinite()
    if not (actual[finite].isfinite().all() and _same(actual, expected)[~finite].all()):
        return math.inf
    error = (actual - expected)[finite].norm()
    return float(error / expected[finite].norm()) if error else 0.0


def _same(a: Tensor, b: Tensor) -> Tensor:
    return (a == b) | (a.isnan() & b.isnan())


class Probe:
    """Times each call, and notes its backend."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.backends: dict[str, set[str]] = defaultdict(set)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return functools.partial(self._call, op)

    def _now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        return time.perf_counter()

    @staticmethod
    def _label(op: str, keywords: dict[str, Any]) -> str:
        return f"{op}+ring" if op == "delta_decode" and keywords.get("ring") else op

    def _call(self, op: str, *arguments: Any, **keywords: Any) -> Any:
        label = self._label(op, keywords)
        with record_choices() as choices:
            start = self._now()
            result = getattr(plait, op)(*arguments, **keywords)
            self.seconds[label].append(self._now() - start)
        self.backends[label].update(choice.backend for choice in choices)
        return result


class CheckingProbe(Probe):
    """Also repeats each call on the reference, and keeps each op's worst error, in its results or in what it wrote."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.errors: dict[str, float] = defaultdict(float)

    def _call(self, op: str, *arguments: Any, **keywords: Any) -> Any:
        given = arguments, keywords
        before, copies = (tree_map_only(Tensor, Tensor.clone, given) for _ in range(2))
        result = super()._call(op, *arguments, **keywords)
        expected = getattr(reference, op)(*copies[0], **copies[1])

        errors = [relative_error(*pair) for pair in zip(tensors_in(result), tensors_in(expected), strict=True)]
        for old, new, wanted in zip(tensors_in(before), tensors_in(given), tensors_in(copies), strict=True):
            # Only what either side wrote counts, or the rest of a pool would dilute the error.
            written = ~(_same(old, new) & _same(old, wanted))
            if written.any():
                errors.append(relative_error(new[written], wanted[written]))
        label = self._label(op, keywords)
        self.errors[label] = max([self.errors[label], *errors])
        return result
