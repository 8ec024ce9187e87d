"""The kernels that join a sequence's pieces compile for GPUs that are not here."""

import json

from tests.core.offline import TARGETS
from tests.core.test_offline import QUICK
from tests.processes import python


def test_they_compile_within_shared_memory():
    used = json.loads(python("-m", "tests.distributed.offline_delta", **QUICK).stdout)
    for target, (_, shared_memory) in TARGETS.items():
        assert set(used[target]) == {"fold_kernel", "share_kernel", "store_kernel"}
        assert max(kernel["shared"] for kernel in used[target].values()) <= shared_memory
        assert not [name for name, kernel in used[target].items() if kernel["races"]]
