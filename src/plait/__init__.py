"""Inference kernels for hybrid LLMs: softmax attention, the gated delta rule and attention residuals."""

import importlib
from typing import TYPE_CHECKING

from plait.core.backend import batch_invariant, use_backend
from plait.core.errors import BackendError, FallbackWarning, InputError
from plait.delta.conv import causal_conv
from plait.delta.norm import gated_norm
from plait.delta.ops import delta_decode, delta_prefill
from plait.delta.options import Conv, Drafts, Gate, Norm, ReplayRing, Snapshot
from plait.delta.replay import replay_advance, replay_flush, replay_reset
from plait.delta.speculation import delta_commit, delta_verify
from plait.residual.bank import ResidualBank
from plait.residual.ops import attn_residual
from plait.softmax.ops import append_kv, attention, merge_attention, paged_attention

__version__ = "0.1.0"

__all__ = [
    "BackendError",
    "Conv",
    "Drafts",
    "FallbackWarning",
    "Gate",
    "InputError",
    "Norm",
    "ReplayRing",
    "ResidualBank",
    "Snapshot",
    "Warmed",
    "append_kv",
    "attention",
    "attn_residual",
    "batch_invariant",
    "causal_conv",
    "delta_commit",
    "delta_decode",
    "delta_prefill",
    "delta_verify",
    "gated_norm",
    "merge_attention",
    "paged_attention",
    "replay_advance",
    "replay_flush",
    "replay_reset",
    "use_backend",
    "warmup",
]

if TYPE_CHECKING:
    from plait import distributed as distributed
    from plait import reference as reference
    from plait.startup.warmup import Warmed, warmup
else:
    _LAZY_MODULES = ("distributed", "reference")

    def __getattr__(name: str) -> object:
        """These load on first use, so that a program without them does not wait."""
        if name in ("Warmed", "warmup"):
            return getattr(importlib.import_module("plait.startup.warmup"), name)
        if name in _LAZY_MODULES:
            return importlib.import_module(f"plait.{name}")
        raise AttributeError(f"module 'plait' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, *_LAZY_MODULES, *(name for name in globals() if name.startswith("__"))]
