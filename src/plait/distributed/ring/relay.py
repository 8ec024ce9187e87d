"""Passes keys and values round the ring, a step ahead of the work on them."""

from collections.abc import Iterator

from torch import Tensor

from plait.distributed import transport
from plait.distributed.ring.plan import Launch, Plan
from plait.distributed.sharding import Sharding, take


def _departing(x: Tensor, rows: slice | Tensor, spare: Tensor) -> Tensor:
    """Some rows of x as one message, which is put together in `spare` unless it already is one."""
    if isinstance(rows, Tensor):
        return take(x, 0, rows, spare[: len(rows)])
    part = x[rows]
    return part if part.is_contiguous() else spare[: len(part)].copy_(part)


def relay(
    function: str, plan: Plan, sharding: Sharding, k: Tensor, v: Tensor
) -> Iterator[tuple[Launch, Tensor, Tensor]]:
    """Yields each launch with the keys and values that it is for. All are [batch, tokens, kv_heads, dim].

    Steps take two buffers in turn. An exchange starts after the work that is already on the stream, so the launches of
    the step before have read the buffer that it fills. Buffers have tokens first, so that their start is contiguous.
    """
    rank, ranks = sharding.rank, len(sharding.sizes)
    held = [plan.steps[0].sent, *(step.received for step in plan.steps)]
    buffers = [[x.new_empty(max(held[turn::2]), x.shape[0], *x.shape[2:]) for x in (k, v)] for turn in (0, 1)]
    cargo = [_departing(x.transpose(0, 1), plan.departing, spare) for x, spare in zip((k, v), buffers[0], strict=True)]
    for number, step in enumerate(plan.steps, 1):
        arriving = [buffer[: step.received] for buffer in buffers[number % 2]]
        sends = [((rank + 1) % ranks, x[: step.sent]) for x in cargo]
        receives = [((rank - 1) % ranks, x) for x in arriving]
        transfer = transport.exchange(sends, receives, k.device, sharding.group, function=function)
        for launch in step.launches:
            yield launch, k, v
        transfer.wait()
        cargo = arriving
        k, v = (x.transpose(0, 1) for x in arriving)
