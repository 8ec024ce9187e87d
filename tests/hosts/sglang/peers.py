"""Where `make test` installs SGLang, and the libraries whose signatures the drop-ins have."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PEERS = ROOT / os.environ.get("PLAIT_TEST_PEERS", ".peers")
SGLANG, SOURCES = PEERS / "sglang", PEERS / "sources"

needs_peers = pytest.mark.skipif(
    not (SGLANG / "sglang").is_dir(), reason="needs the folder that `make test` installs, or PLAIT_TEST_PEERS"
)
