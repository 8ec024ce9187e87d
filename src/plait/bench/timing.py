"""Times work for the current GPU, in microseconds: the median of several runs, each from a cold L2."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

REPLAYS = 15
HOST_RUNS = 200
REST = 0.2  # seconds. After a heavy case the power limit keeps the clock low, which would count against the next
FLUSH_BYTES = 256 << 20  # several times any card's L2


class CaptureError(RuntimeError):
    """The work cannot be captured in a CUDA graph."""


@functools.cache
def _flush_buffer(device: int) -> torch.Tensor:
    return torch.zeros(FLUSH_BYTES // 4, dtype=torch.int32, device=device)


def time_eager(run: Callable[[], object]) -> float:
    """Includes whatever time the GPU spends waiting for the host."""
    flush, times = _flush_buffer(torch.cuda.current_device()), []
    torch.cuda.synchronize()
    time.sleep(REST)
    for _ in range(REPLAYS):
        flush.sum()  # a read leaves no dirty lines for the timed work to write back
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        run()
        end.record()
        torch.cuda.synchronize()
        times.append(start.elapsed_time(end) * 1e3)
    return statistics.median(times)


def time_host(run: Callable[[], object]) -> float:
    """The time that `run` takes to queue its work. Each run starts on an idle GPU, so that no launch has to wait."""
    times = []
    for _ in range(HOST_RUNS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        run()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)


def time_graph(run: Callable[[], object]) -> float:
    """Warms `run` up, captures it in a CUDA graph and times the replays."""
    run()
    run()
    torch.cuda.synchronize()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    try:
        with torch.cuda.graph(graph):
            run()
    except Exception as error:
        torch.cuda.set_stream(stream)  # a failed capture leaves its own stream current
        raise CaptureError(f"cannot be captured in a CUDA graph: {error.__context__ or error}") from error
    return time_eager(graph.replay)
