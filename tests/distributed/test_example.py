"""The example runs under torchrun, and finds that it matches one device."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


def test_two_ranks():
    settings = {
        name: value for name, value in os.environ.items() if not name.startswith(("PLAIT_", "TRITON_INTERPRET"))
    }
    settings |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT / "src"), *filter(None, [settings.get("PYTHONPATH")])])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *LOOPBACK]
    command = [*torchrun, ROOT / "examples" / "context_parallel.py"]
    process = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stdout + process.stderr
    assert process.stdout.count("matches one device") == 2
