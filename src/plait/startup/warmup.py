"""`plait.warmup`: checks its options, rehearses a model's calls, and compiles what they would launch."""

import importlib
import os
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from plait.core.backend import forced_backend, why_not_triton
from plait.core.checks import FLOATS, dtype_name, fail, is_int
from plait.core.errors import BackendError
from plait.core.rehearsing import Rehearsal, rehearsing
from plait.delta.calls import MAX_DRAFTS
from plait.softmax.options import E4M3
from plait.startup.config import load_config, read_model
from plait.startup.model import Model
from plait.startup.rehearsal import Serving

HOSTS = {
    "native": "plait.startup.native",
    "sglang": "plait.hosts.sglang.rehearsal",
    "transformers": "plait.hosts.transformers.rehearsal",
}
_MOST_PROCESSES = 32  # by default. Each takes a few hundred MB, and a model has hardly more slow kernels


@dataclass(frozen=True)
class Warmed:
    """What a warm-up did."""

    kernels: int  # that the model needs
    compiled: int  # of those, the ones that were in no cache
    seconds: float


def _dtype(name: str, value: Any, allowed: tuple[torch.dtype, ...]) -> torch.dtype:
    names = {dtype_name(dtype): dtype for dtype in allowed}
    if (dtype := names.get(str(value).removeprefix("torch."))) is None:
        fail("warmup", f"{name} is {value!r}, but must be one of {', '.join(names)}")
    return dtype


def _count(name: str, value: Any, least: int, most: int | None = None) -> int:
    if not is_int(value) or value < least or (most is not None and value > most):
        bounds = f"{least} or more" if most is None else f"from {least} to {most}"
        fail("warmup", f"{name} is {value!r}, but must be an int, {bounds}")
    return int(value)


def _device(device: Any) -> torch.device:
    try:
        chosen = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if device is None else device)
    except (RuntimeError, TypeError):
        fail("warmup", f"device is {device!r}, but must be a device, such as 'cuda:0'")
    if chosen.type != "cuda":
        return chosen
    if (chosen.index or 0) >= torch.cuda.device_count():
        fail("warmup", f"device is {chosen}, but PyTorch finds {torch.cuda.device_count()} GPUs", "see `plait doctor`")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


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


def compile_rehearsed(rehearse: Callable[[], None], device: torch.device, jobs: int, progress: bool) -> tuple[int, int]:
    """Returns how many kernels `rehearse` needs, and how many of them had to be compiled."""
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
            return len(kernels), compiled
        for trial in rehearsal.trials.values():  # a kernel that fails one leaves its calls to others
            trial()


def warm(model: Model, serving: Serving, host: str, device: torch.device, jobs: int | None, progress: bool) -> Warmed:
    start = time.perf_counter()
    if not _has_kernels(device):
        return Warmed(0, 0, time.perf_counter() - start)
    rehearse = importlib.import_module(HOSTS[host]).rehearse
    jobs = jobs or min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    with torch.cuda.device(device):
        counts = compile_rehearsed(lambda: rehearse(model, serving), device, jobs, progress)
        torch.cuda.empty_cache()
    return Warmed(*counts, time.perf_counter() - start)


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
    if not isinstance(host, str) or host not in HOSTS:
        fail("warmup", f"host is {host!r}, but must be one of {', '.join(HOSTS)}")
    config = load_config(model)
    shapes = read_model(config).sharded(_count("tp", tp, 1))
    own = getattr(model, "dtype", None) or config.get("dtype") or config.get("torch_dtype") or torch.bfloat16
    activations = _dtype("dtype" if dtype else "the model's dtype", dtype or own, FLOATS)
    caches = (activations,) if activations == torch.float32 else (activations, E4M3)
    serving = Serving(
        dtype=activations,
        state_dtype=_dtype("state_dtype", state_dtype, FLOATS),
        kv_dtype=_dtype("kv_dtype", kv_dtype or activations, caches),
        page_size=None if page_size is None else _count("page_size", page_size, 1),
        ring=_count("ring", ring, 0),
        drafts=_count("drafts", drafts, 0, MAX_DRAFTS),
    )
    return warm(shapes, serving, host, _device(device), None if jobs is None else _count("jobs", jobs, 1), progress)
