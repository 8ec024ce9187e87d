"""Fills a cache for a GPU that is not here, again after each kind of damage, and prints what each run did."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import triton

from plait.delta.portable.norm import _norm_kernel
from plait.startup.warmup import compile_rehearsed, fill_cache
from tests.core.offline import offline
from tests.startup.forking import rehearse
from tests.startup.tasks import TASK, on_gpu


def fill():
    """(kernels, those that were compiled, whether it rehearsed)"""
    _norm_kernel.device_caches.clear()
    with mock.patch("plait.hosts.sglang.rehearsal.rehearse", side_effect=lambda *task: rehearse((16, 32))) as rehearsal:
        done = fill_cache(TASK)
    return done.kernels, done.compiled, rehearsal.called


def remove_one(pattern):
    next(Path(triton.knobs.cache.dir).glob(f"*/{pattern}")).unlink()


if __name__ == "__main__":
    with (
        offline("sm90"),
        on_gpu(),
        mock.patch("torch.cuda.device", lambda device: contextlib.nullcontext()),
        mock.patch("plait.startup.warmup._has_kernels", return_value=True),
        mock.patch(
            "plait.startup.warmup.compile_rehearsed",
            lambda rehearse, device, *rest: compile_rehearsed(rehearse, contextlib.nullcontext(), *rest),
        ),
    ):
        runs = {"empty": fill(), "full": fill()}
        remove_one("__grp__*")
        runs |= {"a kernel gone": fill(), "mended": fill()}
        remove_one("plait-warmup.json")
        print(json.dumps(runs | {"receipt gone": fill()}))
