"""A list, kept in Triton's cache, of the files that a warm-up needed.

To find a kernel on disk, Triton parses its source and hashes its own compiler, which takes seconds for a model. A
receipt is found by all that goes into those keys, and says sooner that there is nothing to do. No launch depends on it.
"""

import hashlib
import json
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import triton
from triton._C import libtriton
from triton.runtime.cache import get_cache_manager

from plait.core.packages import installed_version
from plait.startup.task import Task

_NAME = "plait-warmup.json"
_SOURCE = Path(__file__).parents[1]
_VARIABLES = ("PLAIT_", "TRITON_", "PTXAS_")


def _key(task: Task) -> str:
    gpu, compiler = torch.cuda.get_device_properties(task.device), os.stat(libtriton.__file__)
    variables = {name: value for name, value in os.environ.items() if name.startswith(_VARIABLES)}
    facts = (
        (task.model, task.serving, task.host, installed_version(task.host)),
        (gpu.name, gpu.major, gpu.minor, gpu.multi_processor_count),
        (sys.version, torch.__version__, triton.__version__, compiler.st_size, compiler.st_mtime),
        sorted((variables | libtriton.get_cache_invalidating_env_vars()).items()),
        [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(_SOURCE.rglob("*.py"))],
    )
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _files(kernels: Collection[Any]) -> list[Path]:
    """Launchers are in folders of their own, which no kernel names, so this lists every one."""
    folders = {Path(path).parent for kernel in kernels for path in kernel.metadata_group.values()}
    built = [path for folder in folders for path in folder.iterdir() if path.is_file()]
    return [*built, *Path(triton.knobs.cache.dir).glob("*/*.so")]


class Receipt:
    def __init__(self, task: Task) -> None:
        self._key = _key(task)

    def kernels_on_disk(self) -> int:
        """How many the task needs, or 0 unless every file is still there."""
        with suppress(OSError, ValueError, LookupError, TypeError):  # a receipt that cannot be read is none
            if found := get_cache_manager(self._key).get_file(_NAME):
                receipt = json.loads(Path(found).read_text())
                if all(os.path.getsize(path) == size for path, size in receipt["files"]):
                    return int(receipt["kernels"])
        return 0

    def write(self, kernels: Collection[Any]) -> None:
        with suppress(OSError):  # a full cache may be read-only
            files = [(str(path.absolute()), path.stat().st_size) for path in _files(kernels)]
            get_cache_manager(self._key).put(json.dumps({"kernels": len(kernels), "files": files}), _NAME)
