"""Warms a model up, serves random batches, and prints what each compiled. It needs a process outside the interpreter.

    python -m tests.startup.serving TARGET BATCHES CASE...

With a TARGET of "gpu" everything really compiles and runs. Otherwise only Triton's decisions to compile are seen.
"""

import contextlib
import json
import sys
import time
from unittest import mock

import torch
import triton

import plait
from plait.bench.model import configs
from plait.core.op import Op
from plait.startup.config import load_config, read_model
from tests.core.offline import Unbuilt, offline
from tests.startup.traffic import Traffic

CASES = {
    "qwen": (configs.QWEN_35B, 1, {}),
    "qwen-tp4-ring-fp8": (configs.QWEN_35B, 4, {"ring": 16, "drafts": 4, "kv_dtype": torch.float8_e4m3fn}),
    "kimi-linear": (configs.KIMI_LINEAR, 2, {"page_size": 1, "drafts": 5}),
    "k3": (configs.KIMI_K3, 8, {"ring": 16, "page_size": 64}),
}


class Unloaded(Unbuilt):
    def _init_handles(self):
        pass


@contextlib.contextmanager
def pretending(target):
    """CPU tensors get the backend that they would on the target."""

    def choose(op, call, device):
        return "hopper" if target == "sm90" and op._why_not("hopper", call, device) is None else "triton"

    with (
        offline(target),
        mock.patch("triton.compiler.compile", Unloaded),
        mock.patch.object(Op, "_choose", choose),
        mock.patch("plait.startup.warmup._has_kernels", return_value=True),
        mock.patch("plait.startup.compiler.Compiler.uncached", return_value=[]),
        mock.patch("torch.cuda.device", lambda device: contextlib.nullcontext()),
    ):
        yield


@contextlib.contextmanager
def noting_compiles(device):
    """Yields a list that gains the name of each kernel that Triton decides to compile."""
    late, decide = [], triton.runtime.JITFunction._do_compile

    def spy(kernel, *arguments):
        late.append(kernel.__name__)
        return decide(kernel, *arguments)

    # The default device is a mode, so every call takes the path on which Triton looks its kernel up.
    with torch.device(device), mock.patch.object(triton.runtime.JITFunction, "_do_compile", spy):
        yield late


def serve(case, batches, device):
    config, tp, options = CASES[case]
    warmed = plait.warmup(config, tp=tp, device=device, progress=False, **options)
    with noting_compiles(device) as late:
        traffic = Traffic(
            read_model(load_config(config)).sharded(tp), torch.rand if device == "cuda" else torch.empty, **options
        )
        start = time.perf_counter()
        for _ in range(batches):
            traffic.step()
        torch.ones(1).item()
    return vars(warmed) | {"late": late, "serving seconds": time.perf_counter() - start}


if __name__ == "__main__":
    target, batches, *cases = sys.argv[1:]
    with contextlib.nullcontext() if target == "gpu" else pretending(target):
        print(json.dumps({case: serve(case, int(batches), "cuda" if target == "gpu" else "cpu") for case in cases}))
