"""Sees the ops that a model runs."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from plait.core.op import Op

_READ_BACK = {"_local_scalar_dense", "nonzero", "is_nonzero", "equal", "masked_select"}


class Seen(NamedTuple):
    name: str
    is_view: bool


class Ops(TorchDispatchMode):
    """Lists them. One of plait's counts once, whatever its backend does."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        name = function.overloadpacket.__name__
        self.seen.append(Seen(name, function.is_view or name == "_unsafe_view"))
        return function(*arguments, **keywords or {})

    @property
    def work(self):
        return [op.name for op in self.seen if not op.is_view and "empty" not in op.name]


class NoReadBack(torch.overrides.TorchFunctionMode):
    """Fails where the host would wait for a GPU. PyTorch lifts it inside plait's ops, whose CPU backend does read."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        name = getattr(function, "__name__", "")
        assert name not in {*_READ_BACK, "tolist", "item", "__bool__", "__int__", "__index__", "cpu"}, name
        return function(*arguments, **keywords or {})


def record_calls(monkeypatch):
    """A list that gains the checked arguments of each op that takes no shortcut, under torch.compile too."""
    calls, check = [], Op._check_memory
    monkeypatch.setattr(Op, "_check_memory", lambda op, call: calls.append(call) or check(op, call))
    return calls
