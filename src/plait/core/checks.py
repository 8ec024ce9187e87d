"""Argument checks that need only metadata, so they never wait for the device and trace under torch.compile."""

from collections.abc import Sequence
from numbers import Integral
from typing import NoReturn

import torch
from torch import Tensor

from plait.core.errors import InputError

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
FLAGS = (torch.bool, torch.int32, torch.int64)


def fail(function: str, problem: str, fix: str = "") -> NoReturn:
    raise InputError(f"{function}: {problem}: {fix}" if fix else f"{function}: {problem}")


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def is_int(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)


def refuse_gradient(function: str, name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        problem = f"{name} needs a gradient, but plait is forward-only"
        fail(function, problem, "call it under torch.inference_mode() or torch.no_grad()")


class Dims:
    """Checks one call's tensors. An axis name is bound to the first size seen for it, and later tensors must agree."""

    def __init__(self, function: str) -> None:
        self.function = function
        self._bound: dict[str, tuple[int, str]] = {}
        self._home: tuple[torch.device, str] | None = None

    def __getitem__(self, axis: str) -> int:
        return self._bound[axis][0]

    def fail(self, problem: str, fix: str = "") -> NoReturn:
        fail(self.function, problem, fix)

    def bind(self, axis: str, size: int, source: str) -> None:
        """Gives a size to an axis that no tensor shows directly."""
        self._bound[axis] = (size, source)

    def rank(self, name: str, tensor: Tensor) -> int:
        if not isinstance(tensor, Tensor):
            self.fail(f"{name} must be a tensor, got {type(tensor).__name__}")
        return tensor.dim()

    def check(
        self, name: str, tensor: Tensor, axes: str, dtypes: Sequence[torch.dtype] = FLOATS, fix: str = ""
    ) -> None:
        """`axes` names each axis, as in "tokens heads dim". `fix` is advice for a wrong shape."""
        names = axes.split()
        if self.rank(name, tensor) != len(names):
            self.fail(f"{name} has shape {list(tensor.shape)}, but must be [{', '.join(names)}]", fix)
        for axis, size in zip(names, tensor.shape, strict=True):
            if axis not in self._bound:
                self._bound[axis] = (size, name)
            elif self[axis] != size:
                self.fail(
                    f"{name} has shape {list(tensor.shape)}, but must be [{', '.join(names)}] "
                    f"with {axis} = {self[axis]} as in {self._bound[axis][1]}",
                    fix,
                )
        if tensor.dtype not in dtypes:
            wanted = " or ".join([dtype_name(dtype) for dtype in dtypes])
            self.fail(
                f"{name} has dtype {dtype_name(tensor.dtype)}, but must be {wanted}",
                f"make {name} a {dtypes[0]} tensor",
            )
        if self._home is None:
            self._home = (tensor.device, name)
        elif tensor.device != self._home[0]:
            device, first = self._home
            self.fail(f"{name} is on {tensor.device}, but {first} is on {device}", f"move {name} to {device}")
        refuse_gradient(self.function, name, tensor)

    def optional(
        self, name: str, tensor: Tensor | None, axes: str, dtypes: Sequence[torch.dtype] = FLOATS, fix: str = ""
    ) -> None:
        if tensor is not None:
            self.check(name, tensor, axes, dtypes, fix)

    def boundaries(self, name: str, cu_seqlens: Tensor) -> None:
        """Checks a `cu_seqlens` tensor, which has one entry more than there are `requests`."""
        self.check(name, cu_seqlens, f"len({name})", INDICES, "it holds 0 and then the running total of the lengths")
        requests = cu_seqlens.shape[0] - 1
        if requests < 0:
            self.fail(f"{name} is empty", "for no requests, pass [0]")
        if "requests" not in self._bound:
            self.bind("requests", requests, name)
        elif self["requests"] != requests:
            self.fail(f"{name} describes {requests} requests, but {self._bound['requests'][1]} has {self['requests']}")
