"""Attention over dense, packed or paged keys, for every function that appends nothing."""

from torch import Tensor

from plait.compat._errors import on_behalf_of
from plait.compat._flash.dialects import Dialect
from plait.compat._flash.options import Options, translate
from plait.compat._flash.tables import key_counts
from plait.core.checks import fail
from plait.softmax.ops import attention, paged_attention

_NAMES = {"k_cache": "k", "v_cache": "v", "cache_seqlens": "seqused_k"}


def attend(
    function: str,
    dialect: Dialect,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    page_table: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns `(out, lse)`, or `(out, None)`."""
    with on_behalf_of(function, {**_NAMES, **dialect.names}, dialect.error):
        paged, packed_k = page_table is not None, cu_seqlens_k is not None
        if paged and packed_k:
            fail(function, "page_table is not supported with cu_seqlens_k", "pass the key counts as seqused_k")
        call = translate(
            function, dialect, q, k, v, options, cu_seqlens_q=cu_seqlens_q, packed_k=packed_k, cached=paged
        )
        x, keywords, return_lse = call.x, call.keywords, options.return_lse
        keywords["seqused_q"] = seqused_q
        if page_table is None:
            result = attention(
                x.q, x.k, x.v, cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k, return_lse=return_lse, **keywords
            )
        else:
            lengths = key_counts(function, seqused_k, page_table, x.k)
            result = paged_attention(x.q, x.k, x.v, page_table, lengths, return_lse=return_lse, **keywords)
    return call.returned(result, options.out)
