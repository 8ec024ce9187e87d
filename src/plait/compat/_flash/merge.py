"""FlashAttention's merge of partial results, whose LSEs have heads last."""

import torch
from torch import Tensor

from plait.compat._errors import on_behalf_of
from plait.compat._flash.dialects import Dialect
from plait.core.checks import FLOATS, INDICES, Dims
from plait.softmax.ops import merge_attention

_FUNCTION = "flash_attn_combine"

HEADS_LAST = "heads come last here, so an LSE as attention returns it needs .transpose(-1, -2)"


def combine(
    dialect: Dialect,
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    cu_seqlens: Tensor | None = None,
    seqused: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    with on_behalf_of(_FUNCTION, {"outs": "out_partial", "lses": "lse_partial"}, dialect.error):
        dims = Dims(_FUNCTION)
        packed = dims.rank("out_partial", out_partial) == 4
        axes = "parts tokens heads" if packed else "parts requests tokens heads"
        dims.check("out_partial", out_partial, f"{axes} dim", fix="it must have 4 or 5 dimensions: packed, or dense")
        dims.check("lse_partial", lse_partial, axes, (torch.float32,), HEADS_LAST)
        if out_dtype is not None and out_dtype not in FLOATS:
            dims.fail(f"out_dtype is {out_dtype}, but must be bfloat16, float16 or float32", "None means the parts'")
        if out is None:
            out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype or out_partial.dtype)
        elif out_dtype is not None:
            dims.check("out", out, f"{axes.removeprefix('parts ')} dim", (out_dtype,))
        if (unused := _unused_rows(dims, packed, cu_seqlens, seqused)) is not None:
            lse_partial = lse_partial.masked_fill(unused.unsqueeze(-1), -torch.inf)
        _, lse = merge_attention(out_partial, lse_partial.mT, out=out)
    return out, lse.mT


def _unused_rows(dims: Dims, packed: bool, cu_seqlens: Tensor | None, seqused: Tensor | None) -> Tensor | None:
    """Those of no request. Their parts may hold anything, so they are merged as empty."""
    if cu_seqlens is not None:
        if not packed:
            dims.fail("cu_seqlens is given, but out_partial is dense", "pass it as [parts, tokens, heads, dim]")
        dims.boundaries("cu_seqlens", cu_seqlens)
    elif packed:
        dims.bind("requests", 1, "a packed out_partial without cu_seqlens")
    dims.optional("seqused", seqused, "requests", INDICES)
    if cu_seqlens is None:
        return None if seqused is None else torch.arange(dims["tokens"], device=seqused.device) >= seqused[:, None]
    tokens = torch.arange(dims["tokens"], device=cu_seqlens.device)
    ends = cu_seqlens[1:] if seqused is None else cu_seqlens[:-1] + seqused
    ends = torch.nn.functional.pad(ends, (1, 1))  # for the rows before the first request, and after the last
    return tokens >= ends[torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True)]
