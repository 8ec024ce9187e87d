"""Small made-up calls, on which a Hopper kernel is checked against the portable one."""

from collections.abc import Iterator

import torch
from torch import Tensor

from plait.delta.calls import PrefillCall, chunk_count

# The first request is long enough to be split. The larger batch leaves a head only one block.
_BATCHES = ((3600, 1, 70), (3600, 1, 70) + (3,) * 64)
_HEADS = 2


def prefills_like(call: PrefillCall) -> Iterator[PrefillCall]:
    """Calls with the same options, dtypes and optional tensors, so that they run the same kernels."""
    return (_prefill_like(call, lengths) for lengths in _BATCHES)


def _prefill_like(call: PrefillCall, lengths: tuple[int, ...]) -> PrefillCall:
    generator = torch.Generator().manual_seed(0)  # the caller's random numbers must not move

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def cpu(*values: float) -> Tensor:
        return torch.tensor(values, device="cpu")

    requests, key_dim, value_dim = len(lengths), call.k.shape[3], call.v.shape[3]
    tokens = (requests, lengths[0] * 3 // requests) if call.cu_seqlens is None else (1, sum(lengths))
    channels, state = call.g.shape[3:], (_HEADS, value_dim, key_dim)
    # One head remembers across the pieces of a split, and the other forgets within a chunk.
    g = normal(*tokens, _HEADS, *channels) + cpu(-9.0, -2.0).view(_HEADS, *[1] * len(channels))
    g[:, 100:120, 1] += 22  # steep enough for the kernel to take another path
    beta = normal(*tokens, _HEADS) - 2
    values = {
        "q": normal(*tokens, 1, key_dim),
        "k": normal(*tokens, 1, key_dim) * key_dim**-0.5,
        "v": normal(*tokens, _HEADS, value_dim),
        "g": g if call.raw_gate else -torch.nn.functional.softplus(g),
        "beta": beta.sigmoid() if call.sigmoid_scale is None else beta,
        "out": normal(*tokens, _HEADS, value_dim),
        "state": normal(requests, *state),
        "slots": cpu(*reversed(range(requests))),
        "has_state": cpu(1, 1, *[0] * (requests - 2)),
        "cu_seqlens": cpu(0, *lengths).cumsum(0),
        "chunk_states": normal(tokens[0] * chunk_count(tokens[1]) + requests, *state),
        "snapshot_states": normal(requests, *state),
        "snapshot_chunk": cpu(tokens[1] // 180, -1, 1, *[0] * (requests - 3)),
        "A_log": 0.1 * normal(_HEADS),
        "dt_bias": 0.1 * normal(_HEADS, *channels),
    }
    given = {name: x.to(model) for name, x in values.items() if (model := getattr(call, name)) is not None}
    return call._replace(**given)._replace(scale=key_dim**-0.5, pad_slot=-1)
