"""Times a rank's work. It runs eagerly and back to back, as in a long prefill, so the card is under sustained load."""

import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch

from plait.bench.scaling.mixers import MIXERS
from plait.bench.scaling.setting import Setting

_ENOUGH_MS = 150
_MOST_RUNS = 100


class Measured(NamedTuple):
    """One mixer, as in `Work`."""

    ms: dict[str, float]
    error: float
    sent: int
    rounds: list[int]


def time_ms(run: Callable[[], object], device: str) -> float:
    """The mean of as many runs as fill `_ENOUGH_MS`, or one longer run."""

    def mean(runs: int) -> float:
        torch.get_device_module(device).synchronize()
        start = time.perf_counter()
        for _ in range(runs):
            run()
        torch.get_device_module(device).synchronize()
        return (time.perf_counter() - start) * 1e3 / runs

    if (first := mean(1)) >= _ENOUGH_MS:
        return first
    return mean(min(_MOST_RUNS, 1 + int(_ENOUGH_MS / mean(1))))  # the first of those may have taped a shortcut


@torch.no_grad()
def measure(mixer: str, setting: Setting) -> Measured:
    """Raises WrongResult instead of timing one."""
    parts, error, sent, rounds = MIXERS[mixer](setting)
    return Measured({name: time_ms(run, setting.device) for name, run in parts.items()}, error, sent, rounds)


@torch.no_grad()
def _compile(mixer: str, setting: Setting) -> None:
    MIXERS[mixer](setting)


def compile_together(settings: Sequence[Setting]) -> None:
    """Fills Triton's cache from several processes, as each Hopper kernel takes seconds. Errors recur in `measure`."""
    shard = min(setting.shard for setting in settings)
    small = [replace(x, cluster=replace(x.cluster, ranks=4), tokens=4 * shard) for x in settings if x.shard == shard]
    jobs = list(product(MIXERS, small))
    with ProcessPoolExecutor(min(len(jobs), os.cpu_count() or 1), multiprocessing.get_context("spawn")) as workers:
        for job in jobs:
            workers.submit(_compile, *job)
