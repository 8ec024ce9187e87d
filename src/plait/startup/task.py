"""What a warm-up is asked to do, with its options checked."""

import os
from dataclasses import dataclass
from typing import Any

import torch

from plait.core.checks import FLOATS, dtype_name, fail, is_int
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
class Task:
    model: Model
    serving: Serving
    host: str
    device: torch.device
    jobs: int | None

    @property
    def processes(self) -> int:
        return self.jobs or min(len(os.sched_getaffinity(0)), _MOST_PROCESSES)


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


def checked_task(
    model: Any,
    *,
    tp: Any,
    host: Any,
    dtype: Any,
    state_dtype: Any,
    kv_dtype: Any,
    page_size: Any,
    ring: Any,
    drafts: Any,
    device: Any,
    jobs: Any,
) -> Task:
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
    return Task(shapes, serving, host, _device(device), None if jobs is None else _count("jobs", jobs, 1))
