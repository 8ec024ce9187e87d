"""`plait.warmup` and its command: rehearses a model's calls, and compiles what they would launch."""

import importlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from plait.core.backend import forced_backend, why_not_triton
from plait.core.errors import BackendError
from plait.core.rehearsing import Rehearsal, rehearsing
from plait.startup.task import HOSTS, Task, checked_task


@dataclass(frozen=True)
class Warmed:
    """What a warm-up did."""

    kernels: int  # that the model needs
    compiled: int  # of those, the ones that were in no cache
    seconds: float


def _has_kernels(device: torch.device) -> bool:
    if device.type != "cuda" or forced_backend() == "torch":
        return False
    if reason := why_not_triton(device):
        raise BackendError(f"warmup: no kernel can run on {device}: {reason}")
    from plait.core.portable.launch import INTERPRETED

    return not INTERPRETED


def _show(counts: Iterator[int], total: int, progress: bool) -> None:
    columns = TextColumn("Compiling kernels"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    # No thread redraws the bar, since this one forks.
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, disable=not progress) as bar:
        task = bar.add_task("", total=total)
        for count in counts:
            bar.update(task, completed=count, refresh=True)


def compile_rehearsed(
    rehearse: Callable[[], None], device: torch.device, jobs: int, progress: bool
) -> tuple[set[Any], int]:
    """Returns the kernels that `rehearse` needs, and how many of them had to be compiled."""
    from plait.startup.compiler import Compiler, in_parallel

    kernels, compiled = set(), 0
    while True:
        compiler = Compiler()
        rehearsal = Rehearsal(compiler.note)
        # A default device is a function mode, under which no call takes a shortcut to its launch.
        with torch.no_grad(), device, rehearsing(rehearsal):
            rehearse()
        if uncached := compiler.uncached():
            with closing(in_parallel(uncached, jobs)) as counts:
                _show(counts, len(uncached), progress)
        kernels |= compiler.load(ignore_errors=bool(rehearsal.trials))
        compiled += len(uncached)
        if not rehearsal.trials:
            return kernels, compiled
        for trial in rehearsal.trials.values():  # a kernel that fails one leaves its calls to others
            trial()


def use_cache_of(host: str) -> None:
    """Importing SGLang moves Triton's cache, unless the user has placed it."""
    if host == "sglang":
        root = os.path.expanduser(os.environ.get("SGLANG_CACHE_DIR", "~/.cache/sglang"))
        os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(root, "triton"))


def _load(task: Task, progress: bool) -> tuple[set[Any], int]:
    if not _has_kernels(task.device):
        return set(), 0
    rehearse = partial(importlib.import_module(HOSTS[task.host]).rehearse, task.model, task.serving)
    with torch.cuda.device(task.device):
        loaded = compile_rehearsed(rehearse, task.device, task.processes, progress)
        torch.cuda.empty_cache()
    return loaded


def fill_cache(task: Task) -> Warmed:
    """For a process that will launch nothing, and so need not load kernels that are known to be on disk."""
    start, receipt = time.perf_counter(), None
    use_cache_of(task.host)
    if task.device.type == "cuda":
        with suppress(ImportError):  # of Triton, which `_load` explains
            from plait.startup.receipt import Receipt

            receipt = Receipt(task)
    if receipt and (count := receipt.kernels_on_disk()):
        return Warmed(count, 0, time.perf_counter() - start)
    kernels, compiled = _load(task, progress=True)
    if receipt and kernels:
        receipt.write(kernels)
    return Warmed(len(kernels), compiled, time.perf_counter() - start)


def warmup(
    model: Any,
    *,
    tp: int = 1,
    host: str = "native",
    dtype: torch.dtype | str | None = None,
    state_dtype: torch.dtype | str = torch.float32,
    kv_dtype: torch.dtype | str | None = None,
    page_size: int | None = None,
    ring: int = 0,
    drafts: int = 0,
    device: torch.device | str | int | None = None,
    jobs: int | None = None,
    progress: bool = True,
) -> Warmed:
    """Compiles and loads, in parallel, every kernel that one of `tp` ranks needs to serve `model`.

    `model` is a config.json, its folder, a name on the Hugging Face Hub, a dict, or Transformers' config or model.
    `host` says whose calls to prepare for: "native", "sglang" or "transformers". `dtype` defaults to the model's, and
    `kv_dtype` to `dtype`. `ring` is the length of a ReplaySSM ring, and `drafts` the tokens of a speculative step.
    Without a GPU there is nothing to compile, and only the arguments are checked.
    """
    task = checked_task(
        model,
        tp=tp,
        host=host,
        dtype=dtype,
        state_dtype=state_dtype,
        kv_dtype=kv_dtype,
        page_size=page_size,
        ring=ring,
        drafts=drafts,
        device=device,
        jobs=jobs,
    )
    start = time.perf_counter()
    use_cache_of(task.host)
    kernels, compiled = _load(task, progress)
    return Warmed(len(kernels), compiled, time.perf_counter() - start)
