"""Shows torch.compile each distributed function as one op, which runs that function eagerly, with all its checks.

So no plan and no message is traced, and ranks with different shapes cannot compile to different orders of messages.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from plait.core.checks import refuse_gradient
from plait.core.library import define

# Every collective says that it writes this. A compiler must then keep them in order, and keep those whose results this
# rank does not use, though other ranks wait for its messages.
with torch.inference_mode(False):
    TURN = torch.zeros(1, device="cpu")

_shardings: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def new_handle(sharding: object) -> Tensor:
    """Stands for a sharding while it lives. A graph does not depend on a tensor's values, so it serves any other."""
    _shardings[id(sharding)] = sharding
    return torch.tensor(id(sharding), device="cpu")


def name_of(group: ProcessGroup | None) -> str | None:
    return None if group is None else group.group_name


class Opaque:
    """`torch.ops.plait.distributed_<name>`, with the fields of `call`. The other arguments are those of `define`.

    `run` takes the fields as keywords: `group` and `sharding` as the objects that they stand for, and without `turn`.
    """

    def __init__(
        self,
        function: str,
        call: type[Any],
        run: Callable[..., Any],
        writes: tuple[str, ...] = (),
        result_like: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self._function, self._fields, self._eager, self._returns = function, call._fields, run, result_like is not None
        writes += ("turn",) if "turn" in call._fields else ()
        # A first call uploads plans that outlive it, and Gloo waits on the host.
        tags = (torch.Tag.cudagraph_unsafe,)
        self._dispatch = define(
            f"distributed_{function.rpartition('.')[2]}", call, writes, self._run, result_like, tags
        )

    def __call__(self, call: Any) -> Any:
        for name, x in zip(self._fields, call, strict=True):
            if isinstance(x, Tensor):
                refuse_gradient(self._function, name, x)  # when the graph runs, autograd is off
        return self._dispatch(*call)

    def _run(self, *arguments: Any) -> Tensor | None:
        keywords = dict(zip(self._fields, arguments, strict=True))
        keywords.pop("turn", None)
        if keywords.get("group") is not None:
            keywords["group"] = torch.distributed.distributed_c10d._resolve_process_group(keywords["group"])
        if keywords.get("sharding") is not None:
            keywords["sharding"] = _shardings[int(keywords["sharding"])]
        result = self._eager(**keywords)
        return result.contiguous() if self._returns else None
