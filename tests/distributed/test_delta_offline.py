"""The kernels that join a sequence's pieces compile for GPUs that are not here."""

import json
import os
import subprocess
import sys

from tests.core.offline import TARGETS
from tests.core.test_offline import QUICK, ROOT


def test_they_compile_within_shared_memory():
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | QUICK
    command = [sys.executable, "-m", "tests.distributed.offline_delta"]
    process = subprocess.run(command, cwd=ROOT, env=settings, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    used = json.loads(process.stdout)
    for target, (_, shared_memory) in TARGETS.items():
        assert set(used[target]) == {"fold_kernel", "share_kernel", "store_kernel"}
        assert max(kernel["shared"] for kernel in used[target].values()) <= shared_memory
        assert not [name for name, kernel in used[target].items() if kernel["races"]]
