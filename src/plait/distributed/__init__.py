"""Context parallelism on torch.distributed: each rank of a group holds some of a batch's tokens."""

from plait.distributed.conv import causal_conv
from plait.distributed.delta.ops import delta_prefill
from plait.distributed.residual import attn_residual_all_gather, attn_residual_reduce_scatter
from plait.distributed.ring.ops import ring_attention
from plait.distributed.sharding import Sharding

__all__ = [
    "Sharding",
    "attn_residual_all_gather",
    "attn_residual_reduce_scatter",
    "causal_conv",
    "delta_prefill",
    "ring_attention",
]
