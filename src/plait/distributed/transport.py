"""Moves tensors between the ranks of a group. Ranks are counted within the group, and None is the default group.

NCCL's calls only enqueue: the current stream waits for them, and the host does not. Gloo's block the host, and carry
GPU tensors by way of it. Every rank must make the same calls in the same order. `function` is the public function that
an error names.
"""

import math
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from plait.core.checks import fail

Message = tuple[int, Tensor]  # the other rank, and what goes to it or comes from it

_HOST = torch.device("cpu")
_USUAL_TIMEOUT = timedelta(minutes=30)  # PyTorch's
_connected: weakref.WeakSet[ProcessGroup] = weakref.WeakSet()


def _renamed(new: str, old: str) -> Any:
    """Later versions of PyTorch warn about the old name, and earlier ones lack the new."""
    return getattr(dist, new if hasattr(dist, new) else old)


def resolve(group: ProcessGroup | None, *, function: str) -> ProcessGroup:
    """The group itself, or the default one. This process must be in it."""
    if not dist.is_available() or not dist.is_initialized():
        fail(
            function,
            "torch.distributed is not initialised",
            "launch with torchrun, and call torch.distributed.init_process_group() first",
        )
    resolved: object = dist.group.WORLD if group is None else group
    if resolved is dist.GroupMember.NON_GROUP_MEMBER:
        fail(function, f"this process, global rank {dist.get_rank()}, is not in group", "call it only on its members")
    if not isinstance(resolved, ProcessGroup):
        fail(
            function,
            f"group must be a ProcessGroup or None, got {type(group).__name__}",
            "pass what new_group() or a DeviceMesh's get_group() returns",
        )
    return resolved


def timeout_of(group: ProcessGroup, device: torch.device) -> timedelta:
    """PyTorch has no public way to ask."""
    return getattr(getattr(group._get_backend(device), "options", None), "_timeout", _USUAL_TIMEOUT)


def _backends(group: ProcessGroup | None) -> dict[str, str]:
    """By the type of device that each serves."""
    return dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))


def wire_device(device: torch.device, group: ProcessGroup | None, *, function: str) -> torch.device:
    """Where tensors of `device` must be for the group to carry them."""
    backends = _backends(group)
    if backends.get(device.type, "gloo") != "gloo":
        return device
    if _HOST.type not in backends:
        fail(
            function,
            f"the tensors are on {device}, but the group has only {dist.get_backend_config(group)}",
            "move them to this rank's GPU, or use a Gloo group",
        )
    return _HOST


def _metadata_device(beside: object, group: ProcessGroup) -> torch.device:
    """The current GPU is the last resort: it may be the same on all ranks, which NCCL refuses or hangs on."""
    backends = _backends(group)
    if _HOST.type in backends:
        return _HOST
    if isinstance(beside, Tensor) and beside.device.type in backends:
        return beside.device
    return group.bound_device_id or torch.device(next(iter(backends)))


@contextmanager
def _naming_failures(function: str, doing: str, group: ProcessGroup | None) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise dist.DistBackendError(
            f"{function}: rank {dist.get_rank(group)} of {dist.get_world_size(group)} failed while {doing}, most "
            "likely because another rank has died or did not make this call within the group's timeout: read the "
            f"other ranks' errors, and restart them all. The backend said: {error}"
        ) from error


def _bytes(x: Tensor) -> Tensor:
    """A flat view of a contiguous tensor. Backends differ in the dtypes that they take, but all take bytes."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _outgoing(x: Tensor, wire: torch.device) -> Tensor:
    return x.detach().contiguous().to(wire)


def _landing(out: Tensor, wire: torch.device) -> Tensor:
    """`out` itself, if the backend can write it."""
    fits = out.device == wire and out.is_contiguous()
    return out if fits else torch.empty(out.shape, dtype=out.dtype, device=wire)


def _deliver(out: Tensor, landing: Tensor) -> None:
    if landing is not out:
        out.copy_(landing)


def all_gather(out: Tensor, x: Tensor, group: ProcessGroup | None, *, function: str) -> None:
    """Fills `out`, of any shape, with each rank's x in turn. All have one size, and x may be its own part of `out`."""
    if not x.numel():
        return
    wire = wire_device(x.device, group, function=function)
    outgoing, landing = _outgoing(x, wire), _landing(out, wire)
    with _naming_failures(function, "gathering from all ranks", group):
        _renamed("all_gather_single", "all_gather_into_tensor")(_bytes(landing), _bytes(outgoing), group=group)
    _deliver(out, landing)


def all_to_all(
    out: Tensor,
    x: Tensor,
    group: ProcessGroup | None,
    *,
    function: str,
    out_splits: Sequence[int] | None = None,
    in_splits: Sequence[int] | None = None,
) -> None:
    """Sends `in_splits[r]` rows of x to each rank r, and takes `out_splits[r]` rows of `out` from it. None is even."""

    def in_bytes(splits: Sequence[int] | None, rows: Tensor) -> list[int] | None:
        row = math.prod(rows.shape[1:]) * rows.element_size()
        return None if splits is None else [count * row for count in splits]

    wire = wire_device(x.device, group, function=function)
    outgoing, landing = _outgoing(x, wire), _landing(out, wire)
    splits = in_bytes(out_splits, out), in_bytes(in_splits, x)
    with _naming_failures(function, "exchanging with all ranks", group):
        dist.all_to_all_single(_bytes(landing), _bytes(outgoing), *splits, group=group)
    _deliver(out, landing)


def reduce_scatter(out: Tensor, x: Tensor, group: ProcessGroup | None, *, function: str) -> None:
    """Sums x over the ranks. Each gets its own of as many equal parts, in `out`."""
    if not x.numel():
        return
    wire = wire_device(x.device, group, function=function)
    if _backends(group)[wire.type] == "gloo":  # its own sums everything everywhere, and rounds at every rank
        parts = x.new_empty(dist.get_world_size(group), *out.shape)
        all_to_all(parts, x, group, function=function)
        out.copy_(parts.sum(0, dtype=torch.promote_types(x.dtype, torch.float32)))
        return
    outgoing, landing = _outgoing(x, wire), _landing(out, wire)
    with _naming_failures(function, "summing over all ranks", group):
        _renamed("reduce_scatter_single", "reduce_scatter_tensor")(landing.view(-1), outgoing.view(-1), group=group)
    _deliver(out, landing)


def gather_ints(values: Sequence[int], beside: object, group: ProcessGroup, *, function: str) -> list[list[int]]:
    """Each rank's values, which are equally many.

    If the group has no backend for the CPU, they go by the device of `beside`, an argument of the call that should be
    a tensor, and the host waits for it.
    """
    own = torch.tensor(values, dtype=torch.int64, device=_metadata_device(beside, group))
    gathered = own.new_empty(dist.get_world_size(group), len(values))
    all_gather(gathered, own, group, function=function)
    return gathered.tolist()


def gather_text(text: str, beside: object, group: ProcessGroup, *, function: str) -> list[str]:
    """Each rank's text, as `gather_ints` would."""
    encoded = text.encode()
    sizes = [size for (size,) in gather_ints([len(encoded)], beside, group, function=function)]
    rows = gather_ints(list(encoded.ljust(max(sizes))), beside, group, function=function)
    return [bytes(row[:size]).decode() for row, size in zip(rows, sizes, strict=True)]


@dataclass
class Transfer:
    """Messages on their way. Until `wait`, write nothing that is being sent, and touch nothing being received."""

    function: str
    doing: str
    group: ProcessGroup
    timeout: timedelta
    works: list["dist.Work"]  # which a PyTorch without torch.distributed lacks
    outgoing: list[Message]  # which may be copies that nothing else keeps
    landings: list[tuple[Tensor, Tensor]]

    def wait(self) -> None:
        works, self.works = self.works, []  # Gloo would take a second wait for that of another message
        with _naming_failures(self.function, self.doing, self.group):
            for work in works:
                work.wait(self.timeout)
        for out, landing in self.landings:
            _deliver(out, landing)
        self.outgoing, self.landings = [], []


def _wait_limit(group: ProcessGroup, wire: torch.device) -> timedelta:
    """Gloo's sends and receives miss a timeout that is set after the group is made. Any limit makes NCCL's block."""
    return timeout_of(group, wire) if wire == _HOST else timedelta(0)  # which leaves it to the backend


def _connect(group: ProcessGroup, wire: torch.device, function: str) -> None:
    """NCCL needs every rank in a group's first call, and an exchange may involve only some."""
    if wire != _HOST and group not in _connected:
        own = torch.zeros(1, device=wire)
        all_gather(own.new_empty(group.size()), own, group, function=function)
        _connected.add(group)


def exchange(
    sends: Sequence[Message],
    receives: Sequence[Message],
    device: torch.device,
    group: ProcessGroup | None,
    *,
    function: str,
) -> Transfer:
    """Starts sending and receiving tensors of `device`, after the work that is on the current stream.

    Messages between two ranks match in order, and empty ones are dropped. A rank with none must still call it.
    """
    group = resolve(group, function=function)
    wire = wire_device(device, group, function=function)
    _connect(group, wire, function)
    outgoing = [(peer, _outgoing(x, wire)) for peer, x in sends if x.numel()]
    incoming = [(peer, out, _landing(out, wire)) for peer, out in receives if out.numel()]
    operations = [dist.P2POp(dist.irecv, _bytes(x), group=group, group_peer=peer) for peer, _, x in incoming]
    operations += [dist.P2POp(dist.isend, _bytes(x), group=group, group_peer=peer) for peer, x in outgoing]
    doing = f"exchanging with ranks {sorted({operation.group_peer for operation in operations})}"
    on_wire = torch.cuda.device(wire) if wire.type == "cuda" else nullcontext()  # or NCCL's batch may hang
    with on_wire, _naming_failures(function, doing, group):
        works = dist.batch_isend_irecv(operations) if operations else []
    landings = [(out, landing) for _, out, landing in incoming]
    return Transfer(function, doing, group, _wait_limit(group, wire), works, outgoing, landings)
