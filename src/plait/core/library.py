"""Defines the ops of `torch.ops.plait`, so that torch.compile writes their arguments in place.

PyTorch compiles a write to a view as one to its base, and makes the view again just before the op. Inductor takes a
symbolic offset for 0, with no error, so that `pools[layer]` is always the first layer. When a call is functionalised,
it therefore becomes the op's overload `on_bases`, which makes the views itself.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensorMode

from plait.core.offsets import current, has_offset, would_be_misplaced

_LIBRARY = torch.library.Library("plait", "DEF")
_WHOLE = -1  # in place of the rank of a tensor that is its own base


def _define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], tags: Sequence[Any] = ()
) -> None:
    _LIBRARY.define(name + schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"plait::{name}", fake, lib=_LIBRARY)


def _nothing(*arguments: Any) -> None: ...


def _mend(x: Tensor, original: Tensor, *after: Tensor) -> None:
    if x.data_ptr() != original.data_ptr():  # the compiler has cloned it, perhaps too early or from the wrong place
        x.copy_(original)


# Inductor clones all but one of an op's written bases that share an allocation, as the k and v of a cache may. So the
# op only borrows the others, between two ops that declare the write for it. `after` is one that the op does declare.
# It also clones a base whose old value is still needed, and misplaces one that has an offset. `lend` mends that clone.
_define("lend", "(Tensor(a!) x, Tensor original) -> ()", _mend, _nothing)
_define("take_back", "(Tensor(a!) x, Tensor lent, Tensor after) -> ()", _mend, _nothing)
_define("copy_of", "(Tensor x) -> Tensor", torch.clone, torch.clone)  # one that Inductor cannot optimise away


def _base_of(x: Tensor) -> Tensor:
    base = getattr(x, "_inference_mode_base", None) if torch.is_inference_mode_enabled() else x._base
    return x if base is None or base.dtype != x.dtype else base


def _allocation(x: Tensor) -> object:
    return current(x).untyped_storage()


def _place_in(tensors: list[Tensor], x: Tensor) -> int:
    if not any(x is known for known in tensors):
        tensors.append(x)
    return [x is known for known in tensors].index(True)


class Views(NamedTuple):
    """The tensors that a call writes, as `on_bases` takes them. Compiled graphs are cached with this encoding."""

    bases: list[Tensor]
    borrowed: list[Tensor]  # more bases, which are numbered from -1 down
    places: list[Any]  # ints. For each: its field, base and rank; then its offset from the base, sizes and strides

    def add(self, field: int, x: Tensor) -> None:
        base = _base_of(x)
        shares = any(base is not known and _allocation(base) is _allocation(known) for known in self.bases)
        self.places.extend([field, ~_place_in(self.borrowed, base) if shares else _place_in(self.bases, base)])
        if base is x:
            self.places.append(_WHOLE)
        else:  # Inductor misreads only a bare offset, and not a difference
            x, base = current(x), current(base)
            self.places.extend([x.dim(), x.storage_offset() - base.storage_offset(), *x.shape, *x.stride()])

    def tensors(self) -> Iterator[tuple[int, Tensor]]:
        """Each with its field."""
        places, bases = iter(self.places), [*self.bases, *self.borrowed[::-1]]
        for field in places:
            x, rank = bases[next(places)], next(places)
            if rank != _WHOLE:
                offset = x.storage_offset() + next(places)
                x = x.as_strided(list(islice(places, rank)), list(islice(places, rank)), offset)
            yield field, x


def on_bases(
    call: Any, writes: Sequence[str], stand_in: Callable[[Tensor], Tensor] = lambda x: x
) -> tuple[list[Any], Views]:
    """The call's fields less the tensors that it writes, and what is written in place of those."""
    fields, views = list(call), Views([], [], [])
    for name in writes:
        if name in getattr(call, "unwritten", ()) or (value := getattr(call, name)) is None:
            continue
        field = call._fields.index(name)
        for x in value if isinstance(value, list) else [value]:
            views.add(field, stand_in(x))
        fields[field] = [] if isinstance(value, list) else None
    return fields, views


def _on_views(run: Callable[..., Any]) -> Callable[..., Any]:
    def run_on_bases(*arguments: Any) -> Any:
        fields = list(arguments[:-3])
        for field, x in Views(*arguments[-3:]).tensors():
            fields[field] = x if fields[field] is None else [*fields[field], x]
        return run(*fields)

    return run_on_bases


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
    schema = read_only.replace(") ->", ", Tensor(a!)[] bases, Tensor[] borrowed, SymInt[] places) ->")
    _define(f"{name}.on_bases", schema, _on_views(run), fake, tags)

    def functionalise(mode: Any, op: Any, types: Any, arguments: Any, keywords: Any) -> Any:
        copies = []

        def stand_in(x: Tensor) -> Tensor:
            if not would_be_misplaced(x, _base_of(x)):
                return x
            copies.append((x, torch.ops.plait.copy_of(x)))
            return copies[-1][1]

        with mode:
            fields, views = on_bases(call._make(arguments), writes, stand_in)
            for base in (*filter(has_offset, views.bases), *views.borrowed):
                torch.ops.plait.lend(base, base)
            result = packet.on_bases(*fields, *views)
            for base in views.borrowed:
                torch.ops.plait.take_back(base, base, views.bases[0])
            for x, copy in copies:
                x.copy_(copy)
            return result

    torch.library.register_torch_dispatch(f"plait::{name}", FunctionalTensorMode, functionalise, lib=_LIBRARY)
    return packet.default
