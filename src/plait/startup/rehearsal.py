"""What the rehearsals of all hosts share.

A host's `rehearse(model, serving)` makes every kind of call that the host will, with the same dtypes, layouts and
optional tensors. It runs with the GPU as PyTorch's default device, and without gradients. Kernels are noted and not
launched, so tensors may be left uninitialised, and results are garbage.

A kernel is compiled for its tiles, which a few rules choose from the size of the batch. The batches here meet each of
those choices. They are as small as that allows, since a rehearsal allocates their tensors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from plait.startup.model import Linear

_MOST_HEADS = 4096  # in a decode step. Long before that, every rule takes the GPU for full
_POOL_BYTES = 256 << 20  # likewise


@dataclass(frozen=True)
class Serving:
    """The choices of a deployment that kernels are compiled for."""

    dtype: torch.dtype  # of activations and weights
    state_dtype: torch.dtype
    kv_dtype: torch.dtype
    page_size: int | None  # None for the host's usual one
    ring: int  # ReplaySSM's records, or 0
    drafts: int  # for each request in a speculative step, or 0


class Prefill(NamedTuple):
    tokens: int  # of all requests
    requests: int


class Decode(NamedTuple):
    requests: int
    slots: int  # of the pool


PREFILLS = (
    *(Prefill(tokens, 1) for tokens in (1, 37, 256, 512, 1024, 2048)),
    *(Prefill(tokens, requests) for tokens, requests in ((3, 3), (3, 2), (4, 2), (257, 64))),
)
REQUESTS = (1, 2, 8, 32, 128, 512)  # in a step of attention
CONTEXTS = (1, 256, 2048, 16384, 131072)  # the keys that a request has room for
TOKENS = (1, 512)  # for an op that takes each by itself


def decodes(linear: Linear, state_dtype: torch.dtype) -> Iterator[Decode]:
    """Batches that double in size, each with a pool that it fills and with one that it does not."""
    state_bytes = linear.value_heads * linear.value_dim * linear.key_dim * state_dtype.itemsize
    requests = 1
    while requests == 1 or (requests * linear.value_heads <= _MOST_HEADS and requests * state_bytes <= _POOL_BYTES):
        yield from (Decode(requests, requests), Decode(requests, 1 + 3 * requests // 2))
        requests *= 2


floats = partial(torch.empty, dtype=torch.float32)


def indices(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.int32)
