"""Takes each call of an op from checked arguments to a backend."""

import functools
import importlib
import warnings
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from types import ModuleType
from typing import Any, Generic, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from plait.core.backend import BACKENDS, forced_backend, is_switched_on, why_not_hopper, why_not_triton
from plait.core.checks import fail
from plait.core.errors import BackendError, FallbackWarning
from plait.core.library import define
from plait.core.rehearsing import Rehearsal, current_rehearsal
from plait.core.tape import current_tape, spoil_tape
from plait.core.trees import named_tensors
from plait.core.trial import untested_triton, variant_of, why_differs, why_fails

Call = TypeVar("Call", bound=NamedTuple)


class Choice(NamedTuple):
    """The backend that a call got, and why it got none of the preferred ones."""

    op: str
    backend: str
    passed_over: dict[str, str]


_choices: ContextVar[list[Choice] | None] = ContextVar("plait_choices", default=None)
recorded_choices = _choices.get


@contextmanager
def record_choices() -> Iterator[list[Choice]]:
    """Yields a list that gains an entry for every op that this thread runs."""
    choices: list[Choice] = []
    token = _choices.set(choices)
    try:
        yield choices
    finally:
        _choices.reset(token)


def _is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def reads_values(device: torch.device) -> bool:
    """Whether boundaries, slots and pages are read back and checked before a kernel runs."""
    if device.type != "cuda":
        return True
    if not is_switched_on("PLAIT_CHECK"):
        return False
    spoil_tape()  # even in a capture, since the next such call may not be in one
    return not _is_capturing(device)


def refuse_overlaps(
    function: str,
    given: Mapping[str, Tensor | None],
    written: Iterable[str],
    in_place: Collection[tuple[str, str]] = (),
) -> None:
    """Those that cost nothing to see. `in_place` lists the (written, read) pairs that may be one tensor.

    Tensors that are absent or empty overlap nothing.
    """
    tensors = {name: x for name, x in given.items() if x is not None and x.numel()}
    addresses = {name: x.data_ptr() for name, x in tensors.items()}
    for name in filter(tensors.__contains__, written):
        x = tensors[name]
        if any(stride == 0 and size > 1 for size, stride in zip(x.shape, x.stride(), strict=True)):
            fail(function, f"{name} is written, but is an expanded view", "give it memory of its own")
        for other, address in addresses.items():
            if address != addresses[name] or other == name:
                continue
            if (name, other) not in in_place or x.stride() != tensors[other].stride():
                fail(function, f"{name} is written, but overlaps {other}", "give it memory of its own")


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, FallbackWarning, stacklevel=2)


class Op(Generic[Call]):
    """`torch.ops.plait.<name>`. Its arguments are the fields of `call`, the first a tensor, and it returns nothing.

    `writes` names the fields that it mutates, less those that a call lists as `unwritten`. `in_place` lists the
    (written, read) pairs that may be one tensor. `check_values` raises on bad indices. `portable` names the module of
    the Triton kernel, imported on first use, which has `launch(call)` and may have `why_not(call)`. `hopper` names
    that of the Gluon kernel, which has both. `samples` makes small calls like a given one, to check that kernel on an
    untested Triton. An op that `assists` only prepares another's work, so forcing `hopper` runs it on `triton`.
    """

    def __init__(
        self,
        name: str,
        call: type[Call],
        *,
        writes: tuple[str, ...],
        eager: Callable[[Call], None],
        portable: str,
        hopper: str | None = None,
        samples: Callable[[Call], Iterable[Call]] | None = None,
        check_values: Callable[[Call], object] | None = None,
        in_place: tuple[tuple[str, str], ...] = (),
        assists: bool = False,
    ) -> None:
        self.name, self._call, self._writes, self._in_place = name, call, writes, in_place
        self._eager, self._portable_name, self._check_values = eager, portable, check_values
        self._hopper_name, self._samples, self._assists = hopper, samples, assists
        self._verdicts: dict[Hashable, str | None] = {}
        self._dispatch = define(name, call, writes, self._run)

    def __call__(self, call: Call) -> None:
        self._dispatch(*call)

    @functools.cached_property
    def _portable(self) -> ModuleType:
        return importlib.import_module(self._portable_name)

    @functools.cached_property
    def _hopper(self) -> ModuleType | str:
        """The module, or the reason that it does not load."""
        try:
            return importlib.import_module(str(self._hopper_name))
        except Exception as error:  # Gluon is experimental: any release may rename or drop what the module uses
            return f"the kernel does not fit this Triton's Gluon ({type(error).__name__}: {error})"

    def _kernel(self, backend: str) -> ModuleType:
        return cast(ModuleType, self._hopper if backend == "hopper" else self._portable)

    def _run(self, *arguments: Any) -> None:
        call, device = self._call._make(arguments), arguments[0].device
        written = self._check_memory(call)
        backend = self._choose(call, device)
        if current_rehearsal():
            if backend != "torch":
                self._kernel(backend).launch(call)
            return
        # The torch backend reads the values anyway.
        if self._check_values and (backend == "torch" or reads_values(device)):
            spoil_tape()
            self._check_values(call)
        if backend == "torch":
            spoil_tape()
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                self._eager(call)
        else:
            with current_tape() or nullcontext():  # PyTorch lifts a mode for as long as an op runs
                self._kernel(backend).launch(call)
            torch.autograd.graph.increment_version(written)

    def _check_memory(self, call: Call) -> list[Tensor]:
        """Returns the tensors that will be written."""
        tensors, unwritten = named_tensors(call, call._fields), getattr(call, "unwritten", ())
        written = list(named_tensors(call, [name for name in self._writes if name not in unwritten]))
        refuse_overlaps(self.name, tensors, written, self._in_place)
        if tape := current_tape():
            tape.operands += tensors.values()
            tape.written += [tensors[name] for name in written]
        return [tensors[name] for name in written]

    def _why_not_hopper(self, call: Call, device: torch.device) -> str | None:
        if self._hopper_name is None:
            return "this op has no Hopper kernel"
        if reason := why_not_hopper(device):
            return reason
        if isinstance(self._hopper, str):
            return self._hopper
        return self._hopper.why_not(call) or self._why_not_trusted(call, device)

    def _why_not_trusted(self, call: Call, device: torch.device) -> str | None:
        if self._samples is None or (version := untested_triton()) is None:
            return None
        variant = variant_of(call)
        if variant not in self._verdicts:
            spoil_tape()
        if variant not in self._verdicts and not _is_capturing(device):
            if not (rehearsal := current_rehearsal()):
                self._try(variant, self._samples(call))
            elif (self.name, variant) in rehearsal.trials or self._rehearse(rehearsal, variant, [*self._samples(call)]):
                return None
        reason = self._verdicts.get(variant, f"on Triton {version} such a call must run once before it is captured")
        if reason and not forced_backend():
            _warn_once(f"{self.name} does not run on the hopper backend: {reason}")
        return reason

    def _try(self, variant: Hashable, samples: Iterable[Call]) -> None:
        hopper, portable = self._kernel("hopper").launch, self._portable.launch
        faults = (why_differs(sample, self._writes, hopper, portable) for sample in samples)
        self._verdicts[variant] = next(filter(None, faults), None)

    def _rehearse(self, rehearsal: Rehearsal, variant: Hashable, samples: list[Call]) -> bool:
        """Notes the trial's kernels, and leaves it for later. False if it has failed already."""
        for sample in samples:
            if reason := why_fails(sample, self._kernel("hopper").launch):
                self._verdicts[variant] = reason
                return False
            self._portable.launch(sample)
        rehearsal.trials[self.name, variant] = functools.partial(self._try, variant, samples)
        return True

    def _why_not(self, backend: str, call: Call, device: torch.device) -> str | None:
        if backend == "hopper":
            return self._why_not_hopper(call, device)
        if backend == "triton":
            if device.type != "cuda" and forced_backend() is None:  # spares importing Triton, and its slow interpreter
                return f"the tensors are on {device}, not on a GPU"
            return why_not_triton(device) or getattr(self._portable, "why_not", lambda call: None)(call)
        return None

    def _choose(self, call: Call, device: torch.device) -> str:
        forced, passed_over = forced_backend(), {}
        if forced == "hopper" and self._assists:
            forced = "triton"
        for backend in (forced,) if forced else BACKENDS:
            reason = self._why_not(backend, call, device)
            if reason is None:
                break
            if forced:
                hint = "; unless a backend is forced, each call gets the best that fits" if forced == "hopper" else ""
                raise BackendError(f"{self.name}: the {forced} backend was asked for, but {reason}{hint}")
            passed_over[backend] = reason
        if "triton" in passed_over and device.type == "cuda":
            _warn_once(f"{self.name} runs on the slow torch backend: {passed_over['triton']}")
        if (choices := _choices.get()) is not None:
            choices.append(Choice(self.name, backend, passed_over))
        if tape := current_tape():
            tape.choices.append(Choice(self.name, backend, passed_over))
        return backend
