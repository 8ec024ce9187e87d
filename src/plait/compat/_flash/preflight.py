"""Runs the checks of `paged_attention` before an append, so that a bad call appends nothing."""

from typing import Any

import torch
from torch import Tensor

from plait.core import op
from plait.core.backend import forced_backend
from plait.core.checks import INDICES, Dims
from plait.core.errors import InputError
from plait.softmax import checks, indices
from plait.softmax.calls import AttentionCall
from plait.softmax.options import PagedOptions

_FUNCTION = "paged_attention"


def check_paged_attention(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, page_table: Tensor, lengths: Tensor, options: PagedOptions
) -> None:
    """`lengths` counts the keys that the append will add."""
    dims, cu_seqlens_q, qv, out = Dims(_FUNCTION), options["cu_seqlens_q"], options["qv"], options["out"]
    checks.check_queries(dims, q, cu_seqlens_q)
    checks.check_cache(dims, k_cache, v_cache, page_table, lengths, q.dtype)
    checks.check_heads(dims, "k_cache")
    mask = options["causal"], options["window"], options["chunk"]
    _, _, left, right, chunk, _ = checks.scalars(
        dims, options["scale"], options["softcap"], *mask, options["num_splits"]
    )
    dims.optional("cache_leftpad", options["first_key"], "requests", INDICES)
    checks.check_extras(dims, q, cu_seqlens_q is not None, options["sinks"], qv, out)
    checks.expand_scale(dims, "k_scale", options["k_scale"], "k_cache", k_cache)
    checks.expand_scale(dims, "v_scale", options["v_scale"], "k_cache", k_cache)
    if torch.compiler.is_compiling():  # neither addresses nor values exist yet
        return
    if out is not None and out.numel():
        given = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "page_table": page_table, **options}
        tensors = {name: x for name, x in given.items() if isinstance(x, Tensor) and x.numel()}
        op.refuse_overlaps(_FUNCTION, tensors, ["out"])
    if op.reads_values(q.device) or forced_backend() == "torch":
        fields: dict[str, Any] = dict.fromkeys(AttentionCall._fields)  # the rest hold no index
        fields |= {"q": q if cu_seqlens_q is None else q[None], "cu_seqlens_q": cu_seqlens_q}
        fields |= {"k": k_cache, "page_table": page_table, "seqused_k": lengths, "first_key": options["first_key"]}
        fields |= {"left": left, "right": right, "chunk": chunk}
        _check_values(AttentionCall(**fields))


def _check_values(call: AttentionCall) -> None:
    try:
        indices.check_attention(call)
    except InputError as error:
        if "cache_seqlens[" not in str(error):
            raise
        raise InputError(f"{error} (that count includes the new keys)") from None
