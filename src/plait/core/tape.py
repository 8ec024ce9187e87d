"""Watches one ordinary call, and notes what it allocates and launches, and where each of its tensors comes from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor
from torch.overrides import TorchFunctionMode

# By name. Any other function of PyTorch that takes or gives a tensor spoils the tape.
_QUERIES = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel", "size", "stride"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_VIEWS = {
    *("__get__", "__getitem__", "chunk", "expand", "narrow", "permute", "select", "split", "split_with_sizes"),
    *("squeeze", "transpose", "unbind", "unflatten", "unsqueeze", "view"),
    *("contiguous", "flatten", "float", "reshape", "to"),  # unless they copy
}


class Launched(NamedTuple):
    function: Any
    compiled: Any
    grid: tuple[int, ...]
    device: Any
    arguments: tuple[Any, ...]
    constants: Mapping[str, Any]


def leaves(nest: Any) -> list[Any]:
    return [leaf for part in nest for leaf in leaves(part)] if isinstance(nest, (tuple, list)) else [nest]


def _tensors(nest: Any) -> list[Tensor]:
    return [x for x in leaves(nest) if isinstance(x, Tensor)]


class Tape(TorchFunctionMode):
    """A tensor's root is the argument or allocation that it views.

    Roots follow from how a tensor was made and not from its address, since arguments may share memory in this call
    and not in the next.
    """

    def __init__(self, arguments: Any) -> None:
        super().__init__()
        self._roots = {id(x): (x, x) for x in _tensors(arguments)}  # holds each tensor, or its id could be reused
        self.allocations: list[Tensor] = []
        self.launches: list[Launched] = []
        self.operands: list[Tensor] = []  # those whose addresses an op compared
        self.written: list[Tensor] = []
        self.choices: list[Any] = []
        self.spoiled = False

    def root(self, x: Tensor) -> Tensor | None:
        return self._roots[id(x)][1] if id(x) in self._roots else None

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        name = getattr(func, "__name__", "")
        if (name in _QUERIES and not isinstance(result, Tensor)) or getattr(func, "namespace", "") == "plait":
            return result  # an op reports for itself
        given, made = _tensors((args, *(kwargs or {}).values())), _tensors(result)
        if name in _ALLOCATIONS and self.root(result) is None:
            self.allocations.append(result)
            self._roots[id(result)] = result, result
        elif name in _VIEWS and len(given) == 1 and (root := self.root(given[0])) is not None:
            self.spoiled |= any(x.untyped_storage() is not root.untyped_storage() for x in made)
            self._roots |= {id(x): (x, root) for x in made}
        elif given or made:
            self.spoiled = True
        return result


_tape: ContextVar[Tape | None] = ContextVar("plait_tape", default=None)
current_tape = _tape.get


@contextmanager
def taping(arguments: Any) -> Iterator[Tape]:
    tape = Tape(arguments)
    token = _tape.set(tape)
    try:
        with tape:
            yield tape
    finally:
        _tape.reset(token)


def spoil_tape() -> None:
    """Says that a later call with the same metadata may have to do something else than this one."""
    if (tape := current_tape()) is not None:
        tape.spoiled = True
