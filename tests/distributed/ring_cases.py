"""A whole batch, made alike on every rank, and the check that the ring gives this rank's part of the reference."""

import torch

from plait import reference
from plait.distributed import ring_attention
from tests.support import DEVICE, assert_close, boundaries, randn

# On a GPU each head size and dtype compiles its own kernels, so most tests use those of the Hopper path.
DIM, DTYPE = (128, torch.bfloat16) if DEVICE == "cuda" else (16, torch.float32)
HEADS, KV_HEADS = 4, 2
PER_TOKEN = ("q", "k", "v", "qv")


def activations(*rows, dim=DIM, value_dim=DIM, dtype=DTYPE):
    shapes = {"q": (HEADS, dim), "k": (KV_HEADS, dim), "v": (KV_HEADS, value_dim)}
    return {name: randn(*rows, *shape, dtype=dtype) for name, shape in shapes.items()}


def own_part(sharding, call):
    return {name: sharding.shard(x, -3) if name in PER_TOKEN else x for name, x in call.items()}


def expected_part(sharding, call):
    bounds = boundaries(sharding.lengths) if call["q"].dim() == 3 else None
    out, lse = reference.attention(**call, cu_seqlens_q=bounds, cu_seqlens_k=bounds, return_lse=True)
    return sharding.shard(out, -3), sharding.shard(lse, -1)


def check(layout, call, **more):
    """`more` goes to the ring alone, and by default is the sharding."""
    out, lse = ring_attention(**own_part(layout, call), **(more or {"sharding": layout}), return_lse=True)
    expected_out, expected_lse = expected_part(layout, call)
    assert_close(out, expected_out, None if out.dtype == call["q"].dtype else 1e-2)
    assert_close(lse, expected_lse, 1e-4 if call["q"].dtype == torch.float32 else 2e-3)
    assert lse.is_contiguous()
    return out
