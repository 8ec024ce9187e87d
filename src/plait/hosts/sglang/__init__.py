"""The SGLang plugin, which PLAIT_SGLANG switches on. SGLang finds it by its entry point, and nothing here is public."""

import logging
import os

__all__: list[str] = []


def _activate() -> None:
    """SGLang calls this in each of its processes, whether or not the user wants plait."""
    switch = os.environ.get("PLAIT_SGLANG", "")
    if switch in ("1", "force"):
        from plait.hosts.sglang.install import install

        install(forced=switch == "force")
    elif switch not in ("", "0"):
        logging.getLogger(__name__).error("plait is off: PLAIT_SGLANG is %r, but must be 1, force or 0", switch)
