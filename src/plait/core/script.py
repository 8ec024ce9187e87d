"""Turns a tape into a Python function that repeats its launches, if a later call is like the one taped.

The function is straight-line source, since a loop over the arguments would cost more than the launch. For
`gated_norm(x, z, weight, eps=1e-5)` it is, in short:

    def script(args, kwargs):
        if len(args) != 3 or len(kwargs) != 1 or "eps" not in kwargs: return MISS
        x, z, weight = args
        if kwargs["eps"] != 1e-5 or not same_metadata(x, z, weight) or settings() != taped: return MISS
        px, pz, pw = x.data_ptr(), z.data_ptr(), weight.data_ptr()
        if (px | pz | pw) & 15 or len({px, pz, pw}) != 3: return MISS
        out = empty(shape, strides, dtype)
        staged.fill(stream(), px, pz, pw, out.data_ptr())
        staged.launch()
        return out
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from itertools import count
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from torch._C import _increment_version, _is_torch_function_mode_enabled, _len_torch_dispatch_stack
from torch._C._dynamo import guards

from plait.core.backend import settings
from plait.core.op import recorded_choices
from plait.core.tape import Launched, Tape, leaves

Script = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MISS = object()  # what a script returns, before it has done anything, for a call that is not like its own
_ALIGNMENT = 16  # bytes. Triton specialises on this much of an address, and descriptors need it
_TensorGuards: Any = guards.TensorGuards


class _Untraceable(Exception):
    """The call used something that a script cannot make again."""


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    """Sizes are not part of the source, so a new length finds its code here."""
    return compile(source, "<plait script>", "exec")


def _holds_memory(x: Any) -> bool:
    return hasattr(x, "data_ptr") or hasattr(getattr(x, "base", None), "data_ptr")


def _descriptor(kind: type, fields: dict[str, Any], base: Tensor) -> Any:
    """Skips the constructor's checks, which the taped descriptor passed."""
    descriptor: Any = object.__new__(kind)
    descriptor.__dict__.update(fields, base=base)
    return descriptor


def _listed(parts: Iterable[str]) -> str:
    return "".join(f"{part}, " for part in parts)


class _Writer:
    """Methods that return a string give an expression, and may first add the lines that it needs."""

    def __init__(self, tape: Tape) -> None:
        self.tape, self.numbers = tape, count()
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {}
        self.names: dict[int, str] = {}  # of roots, by their id
        self.addresses: dict[int, str] = {}
        self.inputs: list[Tensor] = []

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        return f"{self.constant(function)}({_listed(arguments)})"

    def assign(self, expression: str) -> str:
        name = f"x{next(self.numbers)}"
        self.lines.append(f"{name} = {expression}")
        return name

    def miss_if(self, *conditions: str) -> None:
        self.lines += [f"if {condition}: return MISS" for condition in conditions]

    def root(self, x: Tensor) -> Tensor:
        if (root := self.tape.root(x)) is None:
            raise _Untraceable
        return root

    def address(self, x: Tensor) -> str:
        root = self.root(x)
        if x.numel() == 0:
            return "0"
        if id(root) not in self.addresses:
            self.addresses[id(root)] = self.assign(f"{self.names[id(root)]}.data_ptr()")
        offset = x.data_ptr() - root.data_ptr()
        return self.addresses[id(root)] + (f" + {self.constant(offset)}" if offset else "")

    def match(self, name: str, value: Any) -> None:
        """Unpacks an argument. It must equal `value`, but for its tensors, which `match_tensors` takes together."""
        if isinstance(value, Tensor) and id(value) in self.names:
            self.miss_if(f"{name} is not {self.names[id(value)]}")
        elif isinstance(value, Tensor):
            self.names[id(value)] = name
            self.inputs.append(value)
        elif isinstance(value, (tuple, list)):
            self.miss_if(f"type({name}) is not {self.constant(type(value))} or len({name}) != {len(value)}")
            parts = [f"x{next(self.numbers)}" for _ in value]
            self.lines.append(f"({_listed(parts)}) = {name}")
            for part, item in zip(parts, value, strict=True):
                self.match(part, item)
        elif value is None or isinstance(value, bool):
            self.miss_if(f"{name} is not {value}")
        else:
            signed_zero = isinstance(value, float) and value == 0
            differs = f"str({name}) != '{value}'" if signed_zero else f"{name} != {self.constant(value)}"
            self.miss_if(f"type({name}) is not {self.constant(type(value))} or {differs}")

    def match_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.match("args", args)
        self.miss_if(f"len(kwargs) != {len(kwargs)}")
        for keyword, value in kwargs.items():
            self.miss_if(f"{keyword!r} not in kwargs")
            self.match(self.assign(f"kwargs[{keyword!r}]"), value)

    def match_tensors(self) -> None:
        """Types, shapes, strides, dtypes, devices, requires_grad and dispatch keys, with those of this thread."""
        guard = _TensorGuards(*self.inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        self.miss_if("not " + self.call(guard.check, *(self.names[id(x)] for x in self.inputs)))
        if any(x.requires_grad for x in self.inputs):
            self.match_result(torch.is_grad_enabled)

    def match_result(self, function: Callable[[], Any]) -> None:
        self.miss_if(f"{self.call(function)} != {self.constant(function())}")

    def match_addresses(self) -> None:
        """The same operands must start together, so that the ops' check of overlaps would pass again."""
        first: dict[int, str] = {}
        for x in self.tape.operands:
            if id(self.root(x)) not in self.names:  # an allocation overlaps nothing
                continue
            address = self.address(x)
            if first.setdefault(x.data_ptr(), address) != address:
                self.miss_if(f"{address} != {first[x.data_ptr()]}")
        self.miss_if(f"len({{{_listed(first.values())}}}) != {len(first)}")
        remainders = {self.address(x): x.data_ptr() % _ALIGNMENT for x in self.inputs if id(x) in self.addresses}
        aligned = " | ".join(address for address, remainder in remainders.items() if not remainder)
        self.miss_if(f"({aligned or 0}) & {_ALIGNMENT - 1}")
        self.miss_if(*(f"{address} % {_ALIGNMENT} != {left}" for address, left in remainders.items() if left))

    def allocate(self, x: Tensor) -> None:
        layout = map(self.constant, (tuple(x.shape), x.stride(), x.dtype))
        # What Inductor's code calls. It takes half the time of torch.empty, and uses the current device.
        self.names[id(x)] = self.assign(self.call(getattr(guards, f"_empty_strided_{x.device.type}"), *layout))

    def tensor(self, x: Tensor) -> str:
        root = self.root(x)
        name, offset = self.names[id(root)], x.storage_offset() - root.storage_offset()
        if x is root:
            return name
        if x.dtype != root.dtype:
            raise _Untraceable
        start = f"{name}.storage_offset() + {self.constant(offset)}" if offset else ""
        return f"{name}.as_strided({self.constant(tuple(x.shape))}, {self.constant(x.stride())}, {start})"

    def argument(self, x: Any) -> str:
        """Of a kernel, as its launcher takes it."""
        if isinstance(x, Tensor):
            return self.address(x)
        if not any(map(_holds_memory, leaves(x))):
            return self.constant(x)
        if isinstance(x, tuple):
            return f"({_listed(map(self.argument, x))})"
        if not dataclasses.is_dataclass(x):
            raise _Untraceable
        fields = dict(vars(x))  # a tensor descriptor, which the launcher encodes from its base's address alone
        base = fields.pop("base")
        base = self.root(base) if base.data_ptr() == self.root(base).data_ptr() else base
        return self.call(_descriptor, self.constant(type(x)), self.constant(fields), self.tensor(base))

    def launch(self, launch: Launched, stream: str) -> None:
        from plait.core.portable import direct, staged

        launcher, grid, rest = direct.unpack(launch)
        by_triton = self.call(launcher, *map(self.constant, grid), stream, *map(self.argument, rest))
        if (found := staged.stage(launch.compiled, *direct.grid_and_values(launch))) is None:
            self.lines.append(by_triton)
            return
        name, varying = self.constant(found[0]), _listed(map(self.argument, found[1]))
        # If the driver refuses, Triton gives a new thread its context, or raises the usual error.
        self.lines += [f"{name}.fill({stream}, {varying})", f"if {name}.launch(): {by_triton}"]

    def result(self, x: Any) -> str:
        if isinstance(x, Tensor):
            return self.tensor(x)
        if x is None:
            return "None"
        if not isinstance(x, tuple):
            raise _Untraceable
        parts = list(map(self.result, x))
        return f"({_listed(parts)})" if type(x) is tuple else self.call(type(x), *parts)

    def script(self, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Script:
        from plait.core.portable import direct  # Triton is there, since the call launched a kernel

        tape, device = self.tape, self.tape.launches[0].device
        if any(launch.device != device or not direct.is_repeatable(launch) for launch in tape.launches):
            raise _Untraceable
        current_device, current_stream = direct.device_and_stream()
        at_home = device.type != "cuda" or device.index == current_device()
        if not at_home or any(x.device != device for x in tape.allocations):
            raise _Untraceable

        intruders = torch.compiler.is_dynamo_compiling, _is_torch_function_mode_enabled, _len_torch_dispatch_stack
        self.miss_if(*map(self.call, intruders))
        self.match_arguments(args, kwargs)
        self.match_tensors()
        for function in (settings, direct.triton_settings, current_device):
            self.match_result(function)
        self.match_addresses()

        choices = self.assign(self.call(recorded_choices))
        self.lines.append(f"if {choices} is not None: {choices} += {self.constant(tape.choices)}")
        for x in tape.allocations:
            self.allocate(x)
        stream = self.assign(self.call(current_stream, self.constant(current_device())))
        for launch in tape.launches:
            self.launch(launch, stream)
        written = _listed(self.names[id(self.root(x))] for x in tape.written)
        self.lines += [self.call(_increment_version, f"({written})"), f"return {self.result(result)}"]

        scope: dict[str, Any] = self.constants | {"MISS": MISS}
        exec(_compiled("\n    ".join(["def script(args, kwargs):", *self.lines])), scope)
        script: Script = scope.pop("script")
        return script


def write_script(tape: Tape, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Script | None:
    """For the call that took these arguments and gave this result, unless it cannot be repeated."""
    if tape.spoiled or not tape.launches:
        return None
    try:
        return _Writer(tape).script(args, kwargs, result)
    except _Untraceable:
        return None
