"""Checks and times contenders on cases, and carries on whatever one of them does."""

import gc
import math
import multiprocessing
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import torch

from plait.bench import timing
from plait.bench.families.base import Benchmark, Runnable, WrongResult
from plait.bench.families.host import HOST
from plait.bench.peers import PLAIT
from plait.bench.results import Measurement
from plait.core.op import record_choices

Job = tuple[Benchmark, str]
_MESSAGE_LENGTH = 300


def plan(cases: Sequence[Benchmark], peers: Sequence[str], with_plait: bool = True) -> list[Job]:
    """All of plait comes first, so that a run which is cut short loses only peers."""
    contenders = (PLAIT, *peers) if with_plait else peers
    return [(case, contender) for contender in contenders for case in cases if case.has(contender)]


def summarize(text: str) -> str:
    """One line, with both ends: a compiler puts the place first and the cause last."""
    line, half = " ".join(text.split()), _MESSAGE_LENGTH // 2
    return line if len(line) <= _MESSAGE_LENGTH else f"{line[:half]} ... {line[-half:]}"


@torch.no_grad()
def _scratch_bytes(work: Runnable) -> int:
    """The most GPU memory that a step holds at once, beyond its inputs and what it returns."""
    gc.collect()  # or an earlier case's tensors could be freed during the step, and count as its scratch
    torch.cuda.reset_peak_memory_stats()
    result = work.step(0)
    stats = torch.cuda.memory_stats()
    del result
    return stats["requested_bytes.all.peak"] - stats["requested_bytes.all.current"]


def measure(case: Benchmark, contender: str, device: str) -> Measurement:
    result = Measurement("ok")
    try:
        work = case.build(contender, device)
        result.mode, result.error = work.mode, work.check()
        with record_choices() as choices, torch.no_grad():
            work.step(0)
        if contender == PLAIT:
            result.backend = "+".join(sorted({choice.backend for choice in choices}))
        if contender == PLAIT and case.qkv_bytes and torch.device(device).type == "cuda":
            result.scratch_bytes = _scratch_bytes(work)
        try:
            clock = timing.time_host if case.family == HOST else timing.time_graph
            result.us = clock(work.run) / case.layers
        except timing.CaptureError:
            result.graph = False
            if contender == PLAIT:  # it promises that it can be captured
                raise
            result.us = timing.time_eager(work.run) / case.layers
    except WrongResult as wrong:
        result.status, result.message = "wrong", str(wrong)
        result.error = wrong.error if math.isfinite(wrong.error) else None
    except Exception as error:  # a peer may raise anything
        result.status, result.message = "failed", summarize(f"{type(error).__name__}: {error}")
    return result


def _device_works(device: str) -> bool:
    try:
        torch.ones(1, device=device).item()
    except RuntimeError:
        return False
    return True


def _attempt(case: Benchmark, contender: str, device: str) -> tuple[Measurement, bool]:
    """Also says whether this process is fit for more. A stray access or a failed capture spoils its CUDA context."""
    result = measure(case, contender, device)
    return result, result.graph and _device_works(device)


def run_jobs(jobs: Sequence[Job], device: str) -> Iterator[Measurement]:
    """Yields each job's result. Jobs run in this process until one spoils it, and from then on in fresh ones."""
    remaining, fit = list(jobs), True
    while remaining and fit:
        result, fit = _attempt(*remaining.pop(0), device)
        yield result
    while remaining:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            fit = True
            while remaining and fit:
                try:
                    result, fit = worker.submit(_attempt, *remaining.pop(0), device).result()
                except BrokenProcessPool:
                    result, fit = Measurement("failed", message="its process crashed"), False
                yield result
