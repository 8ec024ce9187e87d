"""Defines the ops of `torch.ops.plait`, so that torch.compile writes their arguments in place.

PyTorch compiles a write to a view as one to its base, and makes the view again just before the op. It can then get the
view's offset wrong, with no error: Inductor takes a symbolic one for 0, and the base's own is counted twice or not at
all. So when a call is functionalised, it becomes the op's overload `on_bases`, which makes the views itself.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

_LIBRARY = torch.library.Library("plait", "DEF")
_WHOLE = -1  # in place of the rank of a tensor that is its own base


def _define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[Any] = ()
) -> None:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"plait::{name}", fake, lib=_LIBRARY)


def _nothing(*arguments: Any) -> None: ...


# Inductor clones all but one of the bases that share an allocation, as the k and v of a cache may. It no longer sees
# that they do once one has passed through this op.
_define("claim", "(Tensor(a!) x) -> ()", _nothing, _nothing)


class Views(NamedTuple):
    """The tensors that a call writes, as `on_bases` takes them."""

    bases: list[Tensor]
    places: list[Any]  # ints. For each: its field, base and rank; then its offset from the base, sizes and strides

    def add(self, field: int, x: Tensor) -> None:
        base = getattr(x, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else x._base
        base = x if base is None or base.dtype != x.dtype else base
        if not any(base is known for known in self.bases):
            self.bases.append(base)
        self.places.extend([field, [known is base for known in self.bases].index(True)])
        if base is x:
            self.places.append(_WHOLE)
        else:  # Inductor misreads only a bare offset, and not a difference
            self.places.extend([x.dim(), x.storage_offset() - base.storage_offset(), *x.shape, *x.stride()])

    def tensors(self) -> Iterator[tuple[int, Tensor]]:
        """Each with its field."""
        places = iter(self.places)
        for field in places:
            x, rank = self.bases[next(places)], next(places)
            if rank != _WHOLE:
                offset = x.storage_offset() + next(places)
                x = x.as_strided(list(islice(places, rank)), list(islice(places, rank)), offset)
            yield field, x


def on_bases(call: Any, writes: Sequence[str]) -> tuple[list[Any], Views]:
    """The call's fields less the tensors that it writes, and those."""
    fields, views = list(call), Views([], [])
    for name in writes:
        if name in getattr(call, "unwritten", ()) or (value := getattr(call, name)) is None:
            continue
        field = call._fields.index(name)
        for x in value if isinstance(value, list) else [value]:
            views.add(field, x)
        fields[field] = [] if isinstance(value, list) else None
    return fields, views


def _on_views(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_on_bases(*arguments: Any) -> Any:
        fields = list(arguments[:-2])
        for field, x in Views(*arguments[-2:]).tensors():
            fields[field] = x if fields[field] is None else [*fields[field], x]
        return run(*fields)

    return run_on_bases


def _claim_shared(bases: list[Tensor]) -> None:
    storages = [base.from_functional().untyped_storage() for base in bases]  # type: ignore[attr-defined]
    for number, base in enumerate(bases):
        if any(storages[number] is other for other in storages[:number]):
            torch.ops.plait.claim(base)


def define(
    name: str,
    call: type[Any],
    writes: Sequence[str],
    run: Callable[..., Tensor | None],
    result_like: Callable[[Any], Tensor] | None = None,
    tags: Sequence[Any] = (),
) -> Callable[..., Any]:
    """`torch.ops.plait.<name>`, whose arguments, and those of `run`, are the fields of the named tuple `call`.

    `writes` names those that it mutates, less any that a call lists as `unwritten`. If it returns a tensor,
    `result_like` makes an empty one from the fields that are not written.
    """

    def prototype() -> None: ...

    def fake(*arguments: Any) -> Tensor | None:
        return result_like(call._make(arguments[: len(call._fields)])) if result_like else None

    prototype.__dict__["__signature__"] = inspect.signature(call).replace(return_annotation=result_like and Tensor)
    schema = torch.library.infer_schema(prototype, mutates_args=writes)
    _define(name, schema, run, fake, tags)
    packet = getattr(torch.ops.plait, name)
    if not writes:
        return packet.default

    read_only = re.sub(r"Tensor\(\w+!\)\??", "Tensor?", schema).replace("Tensor?[]", "Tensor[]")
    schema = read_only.replace(") ->", ", Tensor(a!)[] bases, SymInt[] places) ->")
    _define(f"{name}.on_bases", schema, _on_views(run), fake, tags)

    def functionalise(mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        with mode:
            fields, views = on_bases(call._make(arguments), writes)
            _claim_shared(views.bases)
            return packet.on_bases(*fields, *views)

    torch.library.register_torch_dispatch(f"plait::{name}", FunctionalTensorMode, functionalise, lib=_LIBRARY)
    return packet.default
