"""Small made-up calls, on which a Hopper kernel is checked against the portable one.

Each has the options, dtypes and optional tensors of a given call, so that it runs the same kernels.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from plait.core.trial import normal_source
from plait.delta.calls import CommitCall, DecodeCall, PrefillCall, VerifyCall, chunk_count

# The first request is long enough to be split. The larger batch leaves a head only one block.
_BATCHES = ((3600, 1, 70), (3600, 1, 70) + (3,) * 64)
_HEADS = 2
_DECODE_BATCHES = (2, 160)  # they get different kernels
_DRAFTING_REQUESTS = 8


def _fields_like(call: PrefillCall | DecodeCall | VerifyCall | CommitCall, values: dict[str, Tensor]) -> dict[str, Any]:
    """Those of `values` that the call has, in its dtypes and on its device, and scalars that suit them."""
    given = {name: x.to(model) for name, x in values.items() if (model := getattr(call, name, None)) is not None}
    scale = {} if isinstance(call, CommitCall) else {"scale": call.k.shape[-1] ** -0.5}
    return {**given, **scale, "pad_slot": -1}


def prefills_like(call: PrefillCall) -> Iterator[PrefillCall]:
    return (_prefill_like(call, lengths) for lengths in _BATCHES)


def _prefill_like(call: PrefillCall, lengths: tuple[int, ...]) -> PrefillCall:
    normal = normal_source()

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
    return call._replace(**_fields_like(call, values))


def _memory(call: DecodeCall | VerifyCall | CommitCall, requests: int, room: int) -> dict[str, Tensor]:
    """Pools, rings and drafts with the call's sizes, but for few heads, and as many value heads to a key head."""
    normal, numbers = normal_source(), torch.arange(requests, device="cpu")
    keys, decays = (
        next(x for name in names if (x := getattr(call, name, None)) is not None)
        for names in (("drafts_k", "ring_k", "k"), ("drafts_g", "ring_g", "g"))
    )
    _, value_heads, value_dim, key_dim = call.state.shape
    group = value_heads // keys.shape[1]
    heads, channels = max(group, _HEADS), (key_dim,) if decays.dim() == keys.dim() else ()
    conv_channels = 2 * heads // group * key_dim + heads * value_dim
    records = 1 if call.ring_d is None else call.ring_d.shape[2]
    values = {
        "state": normal(requests, heads, value_dim, key_dim),
        "slots": numbers.flip(0),
        "ring_cursor": (-1 - numbers) % records,  # from the top, so that some requests flush and some append
        "ring_flush": numbers % 7 == 6,
        "conv_state": normal(requests, conv_channels, 0 if call.conv_state is None else call.conv_state.shape[2]),
        "drafts_paths": ((2 << torch.arange(room, device="cpu")) - 1).repeat(requests, 1),
        "drafts_x": normal(requests, room, conv_channels),
        "last": numbers % (room + 1) - 1,
    }
    for name, length in (("ring", records), ("drafts", room)):
        values[f"{name}_d"] = normal(requests, heads, length, value_dim)
        values[f"{name}_k"] = normal(requests, heads // group, length, key_dim) * key_dim**-0.5
        values[f"{name}_g"] = -0.1 * normal(requests, heads, length, *channels).abs()
    return values


def _layer_inputs(call: DecodeCall | VerifyCall, memory: dict[str, Tensor], *tokens: int) -> dict[str, Tensor]:
    normal = normal_source(seed=1)
    (_, heads, value_dim, key_dim), key_heads = memory["state"].shape, memory["ring_k"].shape[1]
    channels, width = memory["ring_g"].shape[3:], 1 if call.conv_weight_q is None else call.conv_weight_q.shape[1]
    g, beta = normal(*tokens, heads, *channels) - 2, normal(*tokens, heads)
    return {
        "q": normal(*tokens, key_heads, key_dim),
        "k": normal(*tokens, key_heads, key_dim) * key_dim**-0.5,
        "v": normal(*tokens, heads, value_dim),
        "g": g if call.raw_gate else -torch.nn.functional.softplus(g),
        "beta": beta.sigmoid() if call.sigmoid_scale is None else beta,
        "out": normal(*tokens, heads, value_dim),
        "conv_weight_q": normal(key_heads * key_dim, width),
        "conv_weight_k": normal(key_heads * key_dim, width) * key_dim**-0.5,
        "conv_weight_v": normal(heads * value_dim, width),
        "conv_bias": 0.1 * normal(memory["conv_state"].shape[1]),
        "norm_z": normal(*tokens, heads, value_dim),
        "norm_weight": normal(value_dim),
        "A_log": 0.1 * normal(heads),
        "dt_bias": 0.1 * normal(heads, *channels),
    }


def decodes_like(call: DecodeCall) -> Iterator[DecodeCall]:
    for requests in _DECODE_BATCHES:
        memory = _memory(call, requests, 1)
        yield call._replace(**_fields_like(call, memory | _layer_inputs(call, memory, requests)))


def verifies_like(call: VerifyCall) -> Iterator[VerifyCall]:
    """Without snapshots, which the portable kernel writes either way."""
    call, room = call._replace(snapshots=None, conv_snapshots=None), max(call.drafts_paths.shape[1], 1)
    memory = _memory(call, _DRAFTING_REQUESTS, room)
    parents = ((torch.arange(room, device="cpu") - 1) // 2).repeat(_DRAFTING_REQUESTS, 1)
    inputs = _layer_inputs(call, memory, _DRAFTING_REQUESTS, room)
    yield call._replace(**_fields_like(call, memory | inputs | {"parents": parents}))


def commits_like(call: CommitCall) -> Iterator[CommitCall]:
    room = 1 if call.drafts_paths is None else max(call.drafts_paths.shape[1], 1)
    yield call._replace(**_fields_like(call, _memory(call, _DRAFTING_REQUESTS, room)))
