"""Small made-up calls, on which the Hopper kernels are checked against the portable one.

Each has the options, dtypes, head sizes and optional tensors of a given call, so that it runs the same kernels.
"""

from collections.abc import Iterator
from typing import Any

import torch

from plait.core.trial import normal_source
from plait.softmax.calls import AttentionCall

_REQUESTS = 2
_KEYS = 2500  # enough to be split
_QUERIES = (1, 3, 150)  # a decode, a verify and a prefill


def attentions_like(call: AttentionCall) -> Iterator[AttentionCall]:
    return (_attention_like(call, queries) for queries in _QUERIES)


def _attention_like(call: AttentionCall, queries: int) -> AttentionCall:
    """With one KV head."""
    normal, numbers = normal_source(), torch.arange(_REQUESTS + 1, device="cpu")
    heads, dim, value_dim = call.q.shape[2] // call.k.shape[2], call.q.shape[3], call.v.shape[3]
    tokens = (_REQUESTS, queries) if call.cu_seqlens_q is None else (1, _REQUESTS * queries)
    keys = (_REQUESTS, _KEYS) if call.cu_seqlens_k is None else (1, _REQUESTS * _KEYS)
    if call.page_table is not None and call.page_table.shape[1] > 1:
        keys = (_REQUESTS * (_KEYS // call.k.shape[1] + 2), call.k.shape[1])
    values = {
        "q": normal(*tokens, heads, dim),
        "k": normal(*keys, 1, dim),
        "v": normal(*keys, 1, value_dim),
        "out": normal(*tokens, heads, value_dim),
        "lse": normal(*tokens, heads),
        "cu_seqlens_q": numbers * queries,
        "cu_seqlens_k": numbers * _KEYS,
        "seqused_q": torch.full_like(numbers[1:], queries),
        "seqused_k": _KEYS // numbers[1:],
        "first_key": numbers[1:],
        "sinks": normal(heads),
        "qv": normal(*tokens, heads, value_dim),
        "k_scale": normal(_REQUESTS, 1).exp(),
        "v_scale": normal(_REQUESTS, 1).exp(),
    }
    if call.page_table is not None:
        values["page_table"] = torch.arange(keys[0], device="cpu").flip(0).view(_REQUESTS, -1)
    given: dict[str, Any] = {
        name: x.to(model) for name, x in values.items() if (model := getattr(call, name)) is not None
    }
    return call._replace(**given, scale=dim**-0.5)
