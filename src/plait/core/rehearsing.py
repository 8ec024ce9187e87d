"""While a thread rehearses, its calls choose their kernels as usual, and hand them over in place of launching them."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Rehearsal:
    # Takes a kernel, and a function that has Triton compile it for the call.
    note: Callable[[Any, Callable[[], object]], None]
    # By variant, the checks of kernels on an untested Triton. They must wait until the kernels are compiled.
    trials: dict[Hashable, Callable[[], None]] = field(default_factory=dict)


_current: ContextVar[Rehearsal | None] = ContextVar("plait_rehearsal", default=None)
current_rehearsal = _current.get


@contextmanager
def rehearsing(rehearsal: Rehearsal) -> Iterator[None]:
    token = _current.set(rehearsal)
    try:
        yield
    finally:
        _current.reset(token)
