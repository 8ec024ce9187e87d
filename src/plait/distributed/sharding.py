"""`Sharding`, and what every function that takes one does with it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.distributed import ProcessGroup

from plait.core.checks import fail, is_int
from plait.distributed import layouts, transport
from plait.distributed.agreement import agreement
from plait.distributed.calls import PositionsCall, ShardCall, UnshardCall
from plait.distributed.opaque import TURN, Opaque, name_of, new_handle

Layout = Literal["contiguous", "zigzag"]
Value = TypeVar("Value")


def _counts(name: str, values: Sequence[int] | Tensor, fix: str) -> tuple[int, ...]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Sequence):
        fail("Sharding", f"{name} is {listed!r}, but must be a list of ints", fix)
    for index, value in enumerate(listed):
        if not is_int(value) or value < 0:
            fail("Sharding", f"{name}[{index}] is {value!r}, but must be an int, 0 or more", fix)
    return tuple(map(int, listed))


def _lay_out(lengths: tuple[int, ...], ranks: int, layout: Layout, sizes: Sequence[int] | None) -> layouts.Pieces:
    if layout not in ("contiguous", "zigzag"):
        fail("Sharding", f"layout is {layout!r}, but must be 'contiguous' or 'zigzag'")
    if layout == "zigzag":
        if sizes is not None:
            fail("Sharding", "sizes is given, but the zigzag layout chooses its own", "drop sizes, or the layout")
        return layouts.zigzag(lengths, ranks)
    if sizes is None:
        return layouts.contiguous(lengths, layouts.even_sizes(sum(lengths), ranks))
    fix = "pass the number of tokens on each rank of the group"
    sizes = _counts("sizes", sizes, fix)
    if len(sizes) != ranks:
        fail("Sharding", f"sizes has {len(sizes)} entries, but the group has {ranks} ranks", fix)
    if sum(sizes) != sum(lengths):
        fail("Sharding", f"sizes add up to {sum(sizes)}, but lengths add up to {sum(lengths)}", fix)
    return layouts.contiguous(lengths, sizes)


def ranges(spans: Sequence[tuple[int, int]], device: torch.device) -> Tensor:
    """The int64 numbers from each span's start up to its stop, end to end."""
    starts, stops = torch.tensor(spans, dtype=torch.int64, device="cpu").view(-1, 2).unbind(1)
    shifts = (stops - (stops - starts).cumsum(0)).repeat_interleave(stops - starts)
    return (torch.arange(len(shifts), device="cpu") + shifts).to(device)


def take(x: Tensor, dim: int, index: Tensor, out: Tensor | None = None) -> Tensor:
    """`index_select`, which PyTorch lacks for FP8 on some devices."""
    stored = torch.uint8 if x.element_size() == 1 else x.dtype
    if out is not None:
        torch.index_select(x.view(stored), dim, index, out=out.view(stored))
        return out
    return x.view(stored).index_select(dim, index).view(x.dtype)


def _token_axis(function: str, x: Tensor, dim: int, tokens: int, whose: str) -> int:
    if not isinstance(x, Tensor):
        fail(function, f"x must be a tensor, got {type(x).__name__}")
    if x.requires_grad and torch.is_grad_enabled():
        fail(function, "x needs a gradient, but plait is forward-only", "call it under torch.inference_mode()")
    fix = "dim is the axis of tokens: 0 if x is packed, and 1 if it is [batch, tokens, ...]"
    if not is_int(dim) or not -x.dim() <= dim < x.dim():
        fail(function, f"dim is {dim!r}, but x has shape {list(x.shape)}", fix)
    if x.shape[dim] != tokens:
        fail(function, f"x has shape {list(x.shape)}, but axis {dim} must have the {tokens} tokens of {whose}", fix)
    return dim % x.dim()


@dataclass(frozen=True, init=False)
class Sharding:
    """Which of a batch's tokens each rank of a group holds. All ranks build the same one, with no communication.

    `lengths` are those of the whole sequences. A dense batch [batch, tokens, ...] has the one length `[tokens]`.

    In the "contiguous" layout each rank holds the next stretch of the packed batch: `sizes[rank]` tokens, or by default
    an equal share. In "zigzag" each holds an early and a late part of every long sequence, and some short ones whole,
    which balances causal attention. `pieces[rank]` lists a rank's (sequence, start, stop), in the order of its tokens,
    which is that of the whole batch. Keep one for all layers, since it caches their plans and index tensors.
    """

    lengths: tuple[int, ...]
    layout: Layout
    sizes: tuple[int, ...]
    pieces: layouts.Pieces = field(repr=False)
    group: ProcessGroup = field(repr=False)
    rank: int = field(repr=False)
    _cache: dict[Hashable, Any] = field(repr=False, compare=False)
    _handle: Tensor = field(repr=False, compare=False)

    def __init__(
        self,
        lengths: Sequence[int] | Tensor,
        *,
        group: ProcessGroup | None = None,
        layout: Layout = "contiguous",
        sizes: Sequence[int] | None = None,
    ) -> None:
        group = transport.resolve(group, function="Sharding")
        lengths = _counts("lengths", lengths, "pass the length of each whole sequence, or [tokens] for a dense batch")
        pieces = _lay_out(lengths, group.size(), layout, sizes)
        sizes = tuple(sum(piece.size for piece in own) for own in pieces)
        vars(self).update(lengths=lengths, layout=layout, sizes=sizes, pieces=pieces)
        vars(self).update(group=group, rank=group.rank(), _cache={}, _handle=new_handle(self))

    @classmethod
    def from_cu_seqlens(
        cls,
        cu_seqlens: Sequence[int] | Tensor,
        *,
        group: ProcessGroup | None = None,
        layout: Layout = "contiguous",
        sizes: Sequence[int] | None = None,
    ) -> "Sharding":
        """From the boundaries of the whole batch. A GPU tensor is read back."""
        fix = "pass 0 and then the running total of the lengths"
        bounds = _counts("cu_seqlens", cu_seqlens, fix)
        if bounds[:1] != (0,):
            fail("Sharding", f"cu_seqlens starts with {bounds[0] if bounds else 'nothing'}, but must start with 0", fix)
        for index, (start, stop) in enumerate(pairwise(bounds), 1):
            if stop < start:
                fail("Sharding", f"cu_seqlens falls from {start} to {stop} at index {index}", fix)
        return cls([stop - start for start, stop in pairwise(bounds)], group=group, layout=layout, sizes=sizes)

    def positions(self, device: torch.device | str) -> Tensor:
        """The position of each of this rank's tokens in its sequence, as a new int64 tensor [local tokens]."""
        if is_dynamo_compiling():
            return _POSITIONS(PositionsCall(self._handle, torch.device(device), self.sizes[self.rank]))
        own, target = self.pieces[self.rank], torch.empty(0, device=device).device
        return cached(self, ("positions", target), lambda: ranges([piece[1:] for piece in own], target)).clone()

    def _spans(self, rank: int) -> list[tuple[int, int]]:
        """Where a rank's pieces lie in the whole batch."""
        firsts = cached(self, "firsts", lambda: list(accumulate(self.lengths, initial=0)))
        return [(firsts[sequence] + start, firsts[sequence] + stop) for sequence, start, stop in self.pieces[rank]]

    def shard(self, x: Tensor, dim: int = 0) -> Tensor:
        """A copy of this rank's part of x, which has the whole batch's tokens along `dim`. Nothing travels."""
        if is_dynamo_compiling():
            return _SHARD(ShardCall(x, dim, self.sizes[self.rank], self._handle))
        dim = _token_axis("Sharding.shard", x, dim, sum(self.lengths), "the whole batch")
        return take(x, dim, cached(self, ("shard", x.device), lambda: ranges(self._spans(self.rank), x.device)))

    def _gathered_rows(self, device: torch.device) -> Tensor:
        """Where each token of the whole batch lies among the shards, each padded to the largest."""
        places = []
        for rank in range(len(self.sizes)):
            row = rank * max(self.sizes)
            for start, stop in self._spans(rank):
                places.append((start, (row, row + stop - start)))
                row += stop - start
        return ranges([rows for _, rows in sorted(places)], device)

    def unshard(self, x: Tensor, dim: int = 0) -> Tensor:
        """The whole batch, on every rank, from each one's part x with tokens along `dim`. All ranks must call it."""
        if is_dynamo_compiling():
            return _UNSHARD(UnshardCall(x, dim, sum(self.sizes), self._handle, TURN))
        function = "Sharding.unshard"
        with agreement(function, self.group, x) as facts:
            dim = _token_axis(function, x, dim, self.sizes[self.rank], f"rank {self.rank}")
            transport.wire_device(x.device, self.group, function=function)
            rows = x.movedim(dim, 0)
            facts.update({"sharding": self, "dim": dim, "the shape of a token": rows.shape[1:], "the dtype": x.dtype})
        gathered = x.new_empty(len(self.sizes), max(self.sizes), *rows.shape[1:])
        gathered[self.rank, : len(rows)] = rows
        transport.all_gather(gathered, gathered[self.rank], self.group, function=function)
        index = cached(self, ("unshard", x.device), lambda: self._gathered_rows(x.device))
        return take(gathered.flatten(0, 1).movedim(0, dim), dim, index)


def _resized(call: ShardCall | UnshardCall) -> Tensor:
    shape = list(call.x.shape)
    shape[call.dim] = call.tokens
    return call.x.new_empty(shape)


_POSITIONS = Opaque(
    "Sharding.positions",
    PositionsCall,
    lambda sharding, device, tokens: sharding.positions(device),
    result_like=lambda call: torch.empty(call.tokens, dtype=torch.int64, device=call.device),
)
_SHARD = Opaque("Sharding.shard", ShardCall, lambda sharding, x, dim, tokens: sharding.shard(x, dim), (), _resized)
_UNSHARD = Opaque(
    "Sharding.unshard", UnshardCall, lambda sharding, x, dim, tokens: sharding.unshard(x, dim), (), _resized
)


def op_fields(group: ProcessGroup | None, sharding: Sharding | None) -> tuple[str | None, Tensor | None, Tensor]:
    """The last fields of a collective's call."""
    return name_of(group), None if sharding is None else sharding._handle, TURN


def cached(sharding: Sharding, key: Hashable, build: Callable[[], Value]) -> Value:
    """`build()`, run once for this sharding and key. Put the device in the key of a tensor, and never write to it."""
    if key not in sharding._cache:
        with torch.inference_mode(False):  # a later caller may be outside it
            sharding._cache[key] = build()
    return sharding._cache[key]


def group_of(function: str, group: ProcessGroup | None, sharding: Sharding | None) -> ProcessGroup:
    """The group that a call runs on. Call it before `agreement`, and `check_shard` inside."""
    if group is None and isinstance(sharding, Sharding):
        group = sharding.group
    return transport.resolve(group, function=function)


def check_shard(function: str, name: str, x: Tensor, packed: bool, group: ProcessGroup, sharding: object) -> None:
    """Checks that x, which is [tokens, ...] if packed and else [batch, tokens, ...], is this rank's shard."""
    transport.wire_device(x.device, group, function=function)
    if sharding is None:
        if packed:
            fail(
                function,
                f"{name} has shape {list(x.shape)}, which is packed, but there is no sharding",
                "pass sharding=Sharding(lengths), or add a batch axis if it is one sequence",
            )
        return
    if not isinstance(sharding, Sharding):
        fail(function, f"sharding must be a Sharding, got {type(sharding).__name__}", "pass Sharding(lengths)")
    if sharding.group is not group:
        fail(function, "sharding was built for another group", "drop group, which defaults to the sharding's")
    if not packed and len(sharding.lengths) != 1:
        fail(
            function,
            f"{name} has shape {list(x.shape)}, which is dense, but sharding has {len(sharding.lengths)} sequences",
            "drop the batch axis if it is packed, or pass Sharding([tokens]) for a dense batch",
        )
    tokens, wanted = x.shape[0 if packed else 1], sharding.sizes[sharding.rank]
    if tokens != wanted:
        fail(
            function,
            f"{name} has {tokens} tokens, but sharding gives rank {sharding.rank} {wanted}",
            f"pass this rank's part, as sharding.shard({name}{'' if packed else ', dim=1'}) returns it",
        )


def infer_sharding(function: str, x: Tensor, group: ProcessGroup) -> Sharding:
    """That of dense contiguous shards, given this rank's x [batch, tokens, ...]. The ranks exchange their sizes."""
    sizes = [size for (size,) in transport.gather_ints([x.shape[1]], x, group, function=function)]
    return Sharding([sum(sizes)], group=group, sizes=sizes)
