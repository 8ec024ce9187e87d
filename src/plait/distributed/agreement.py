"""Under PLAIT_CHECK=1, makes a mistake on any rank an error on all of them, before a tensor travels."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from plait.core.backend import is_switched_on
from plait.core.checks import dtype_name, fail
from plait.core.errors import InputError
from plait.distributed import transport

_LONGEST_FACT = 160  # characters


def _is_checking() -> bool:
    if not is_switched_on("PLAIT_CHECK"):
        return False
    return not (torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


def _describe(value: object) -> str:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    text = repr(value.tolist() if isinstance(value, Tensor) else list(value) if type(value) is torch.Size else value)
    if len(text) <= _LONGEST_FACT:
        return text
    return f"{text[:_LONGEST_FACT]}... (hash {hashlib.sha256(text.encode()).hexdigest()[:8]})"


def _holders(values: Sequence[str | None]) -> dict[str, str]:
    """Each distinct value but None, and words for the ranks that have it."""
    ranks: dict[str, list[str]] = {}
    for rank, value in enumerate(values):
        if value is not None:
            ranks.setdefault(value, []).append(str(rank))
    return {value: f"rank{'s' * (len(its) > 1)} {', '.join(its)}" for value, its in ranks.items()}


def _compare(function: str, group: ProcessGroup, x: object, facts: dict[str, object], error: InputError | None) -> None:
    described = {"the function": function} | {name: _describe(value) for name, value in facts.items()}
    own = json.dumps([error and str(error).removeprefix(f"{function}: "), described])
    errors, reports = zip(*map(json.loads, transport.gather_text(own, x, group, function=function)), strict=True)
    if failures := _holders(errors):
        problems = "; ".join(f"on {ranks}, {problem}" for problem, ranks in failures.items())
        raise InputError(f"{function}: {problems}") from error
    for name in dict.fromkeys(name for report in reports for name in report):
        holders = _holders([report.get(name, "absent") for report in reports])
        if len(holders) > 1:
            values = ", and ".join(f"{value} on {ranks}" for value, ranks in holders.items())
            fail(function, f"{name} must be the same on every rank, but is {values}", "make the same call on all ranks")


@contextmanager
def agreement(function: str, group: ProcessGroup | None, x: object) -> Iterator[dict[str, object]]:
    """Goes around a function's local checks, and yields a dict for them to fill with what the ranks must agree on.

    x is the function's first tensor, not yet checked, and says which GPU is this rank's. Values are compared by their
    `repr`, and tensors by their elements, so keep those small. The body must not communicate. Without PLAIT_CHECK, or
    while a CUDA graph is captured, nothing is compared and nothing travels.
    """
    group = transport.resolve(group, function=function)
    facts: dict[str, object] = {}
    if not _is_checking():
        yield facts
        return
    try:
        yield facts
    except InputError as error:
        _compare(function, group, x, {}, error)
        raise
    _compare(function, group, x, facts, None)
