"""Inference kernels for hybrid LLMs: softmax attention, the gated delta rule and attention residuals."""

from plait.core.backend import batch_invariant, use_backend
from plait.core.errors import BackendError, FallbackWarning, InputError
from plait.delta.conv import causal_conv
from plait.delta.norm import gated_norm
from plait.delta.ops import delta_decode, delta_prefill
from plait.delta.options import Gate, ReplayRing, Snapshot
from plait.residual.ops import attn_residual
from plait.softmax.ops import append_kv, attention, merge_attention, paged_attention

__all__ = [
    "BackendError",
    "FallbackWarning",
    "Gate",
    "InputError",
    "ReplayRing",
    "Snapshot",
    "append_kv",
    "attention",
    "attn_residual",
    "batch_invariant",
    "causal_conv",
    "delta_decode",
    "delta_prefill",
    "gated_norm",
    "merge_attention",
    "paged_attention",
    "use_backend",
]
