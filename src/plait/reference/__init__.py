"""The ops in float64, token by token. They share no code with the backends that they check."""

from plait.reference.conv_norm import causal_conv, gated_norm
from plait.reference.decode import delta_commit, delta_decode, delta_verify
from plait.reference.delta import delta_prefill
from plait.reference.replay import replay_advance, replay_flush, replay_reset
from plait.reference.residual import attn_residual
from plait.reference.softmax import append_kv, attention, merge_attention, paged_attention

__all__ = [
    "append_kv",
    "attention",
    "attn_residual",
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
]
