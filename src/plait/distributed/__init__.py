"""Context parallelism on torch.distributed: each rank of a group holds some of a batch's tokens."""

from plait.distributed.sharding import Sharding

__all__ = [
    "Sharding",
]
