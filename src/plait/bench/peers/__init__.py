"""The other libraries that plait is timed against. None is imported until a case is built for it.

An adapter takes a case and its inputs, and returns the peer's step on them.
"""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from plait.core.packages import installed_version

PLAIT = "plait"


class Peer(NamedTuple):
    needs: dict[str, str]  # the distribution of each package that it imports
    adapters: dict[str, str]  # for each family, "module.function" in this package

    def adapter(self, family: str) -> Callable[[Any, Any], Callable[[int], Any]]:
        module, function = self.adapters[family].split(".")
        return getattr(importlib.import_module(f"{__name__}.{module}"), function)

    def why_missing(self) -> str | None:
        absent = [
            distribution
            for package, distribution in self.needs.items()
            if package not in sys.modules and importlib.util.find_spec(package) is None
        ]
        return f"needs {' and '.join(absent)}" if absent else None


def _softmax(function: str) -> dict[str, str]:
    return dict.fromkeys(("attention", "packed-attention", "paged-prefill", "paged-decode"), f"softmax.{function}")


_SGLANG, _FLA = {"sglang": "sglang"}, {"fla": "fla-core"}

# In the order that they run: those that start in seconds come before those that tune for minutes.
PEERS = {
    "fa2": Peer({}, _softmax("fa2")),
    "cudnn": Peer({}, _softmax("cudnn")),
    "sglang": Peer(
        _SGLANG,
        {
            "gdn-prefill": "sglang.gdn_prefill",
            "kda-prefill": "sglang.kda_prefill",
            "decode": "sglang_decode.decode",
            "replay": "sglang_decode.replay",
            "step": "sglang_decode.step",
            "verify": "sglang_decode.verify",
            "residual": "sglang.residual",
            "residual-pass": "sglang_layers.residual_pass",
            "layer-prefill": "sglang_layers.linear_prefill",
            "attention-prefill": "sglang_layers.attention_prefill",
            "attention-step": "sglang_layers.attention_step",
        },
    ),
    "helion": Peer(
        _SGLANG | {"helion": "helion", "filecheck": "filecheck"},
        {
            "kda-prefill": "sglang.helion_prefill",
            "decode": "sglang_decode.helion_decode",
            "replay": "sglang_decode.helion_replay",
        },
    ),
    "fla": Peer(_FLA, {"gdn-prefill": "fla.gdn_prefill", "kda-prefill": "fla.kda_prefill", "residual": "fla.residual"}),
    "fla-gluon": Peer(_FLA, {"residual": "fla.gluon_residual"}),
    "fa4": Peer({"flash_attn": "flash-attn-4"}, _softmax("fa4")),
    "flashinfer": Peer(_SGLANG | {"flashinfer": "flashinfer-python"}, {"gdn-prefill": "flash_gdn.flashinfer"}),
    "flashqla": Peer({"flash_qla": "flash-qla"}, {"gdn-prefill": "flash_gdn.flashqla"}),
}
TRANSFORMERS = Peer({"transformers": "transformers"}, {})  # a host, whose stock code is the rival


def installed_versions() -> dict[str, str]:
    needed = (name for peer in (*PEERS.values(), TRANSFORMERS) for name in peer.needs.values())
    names = ["plait-attn", "torch", "triton", *needed]
    return {name: version for name in names if (version := installed_version(name))}
