"""How long `plait warmup` takes for a model, from an empty Triton cache and then from the full one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from plait.bench.model.configs import Rank
from plait.bench.results import CompileTime
from plait.bench.runner import summarize


def time_compile(model: Rank) -> CompileTime:
    """Each time is that of the whole command, from the start of Python."""
    with tempfile.TemporaryDirectory() as folder:
        cache, seconds = Path(folder, "cache"), []
        Path(folder, "config.json").write_text(json.dumps(model.config))
        command = [sys.executable, "-m", "plait", "warmup", folder, "--tp", str(model.tp), "--ring", "16"]
        for _ in ("empty", "full"):
            start = time.perf_counter()
            done = subprocess.run(
                command, env=os.environ | {"TRITON_CACHE_DIR": str(cache)}, capture_output=True, text=True
            )
            seconds.append(time.perf_counter() - start)
            if done.returncode:
                return CompileTime("failed", message=summarize(" ".join(done.stderr.splitlines()[-3:])))
        kernels = sum(path.suffix in (".cubin", ".hsaco") for path in cache.rglob("*"))
    return CompileTime("ok", seconds[0], kernels, cached_seconds=seconds[1])
