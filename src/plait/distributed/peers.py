"""Every rank's copy of a tensor in PyTorch's symmetric memory, as tensors that a kernel here can read and write."""

from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from plait.core.checks import fail
from plait.distributed.transport import timeout_of

_FIX = "allocate it with torch.distributed._symmetric_memory.empty on every rank, or turn peer_buffers off"
_LONGEST_WAIT = 2**31 - 1  # milliseconds


class Peers(NamedTuple):
    buffers: list[Tensor]  # by rank
    barrier: Callable[[], None]  # on the current stream. It ends in a CUDA error after the group's timeout


def check_shareable(function: str, name: str, x: Tensor) -> None:
    if not x.is_cuda or not x.is_contiguous():
        problem = f"{name} is on {x.device} with strides {x.stride()}, but peer_buffers needs a contiguous GPU tensor"
        fail(function, problem, _FIX)


def find_peers(function: str, name: str, x: Tensor, group: ProcessGroup) -> Peers:
    """The first call on an allocation is a collective that waits on the host. x may be part of one."""
    from torch.distributed import _symmetric_memory as symmetric

    handle = symmetric.rendezvous(x, group)
    if handle is None:
        fail(function, f"{name} is not in symmetric memory, which peer_buffers needs", _FIX)
    offset = (x.data_ptr() - handle.get_buffer(group.rank(), (1,), x.dtype).data_ptr()) // x.element_size()
    buffers = [handle.get_buffer(rank, x.shape, x.dtype, offset) for rank in range(group.size())]
    milliseconds = min(timeout_of(group, x.device) // timedelta(milliseconds=1), _LONGEST_WAIT)
    return Peers(buffers, lambda: handle.barrier(timeout_ms=milliseconds))
