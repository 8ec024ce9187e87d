"""Translates the arguments that all the attention functions share, and their results."""

from typing import NamedTuple

from torch import Tensor

from plait.compat._flash import fp8
from plait.compat._flash.dialects import Dialect
from plait.compat._flash.ranks import Activations, usual_ranks
from plait.core.checks import Dims, fail, is_int
from plait.softmax.options import PagedOptions, Window

NO_MODS = "only causal, window_size, softcap and sinks change the scores"

_LATENT_DIM = 512


class Options(NamedTuple):
    """As the caller spelled them."""

    softmax_scale: float | None
    causal: bool
    window_size: Window
    softcap: float
    return_lse: bool
    attention_chunk: int | None = None
    num_splits: int | None = None
    sinks: Tensor | None = None
    qv: Tensor | None = None
    descales: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None)  # of q, k and v
    out: Tensor | None = None


class Translated(NamedTuple):
    x: Activations
    keywords: PagedOptions
    heads_last: bool  # in the LSE

    def returned(self, result: Tensor | tuple[Tensor, Tensor], out: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """The native op's result in the caller's layout. `out` is the caller's own."""
        written, lse = result if isinstance(result, tuple) else (result, None)
        if lse is not None and self.heads_last:
            lse = lse.mT.contiguous()
        return self.x.like_q(written) if out is None else out, lse


def splits_unless_default(num_splits: int | None) -> int | None:
    """Where 1 is the default it is no request, and would leave most of the GPU idle on few queries."""
    return None if num_splits == 1 else num_splits


def _window_sides(function: str, window_size: Window | Tensor) -> Window:
    on_host = isinstance(window_size, Tensor) and window_size.device.type == "cpu"  # as upstream's tests pass it
    sides = window_size.tolist() if isinstance(window_size, Tensor) and on_host else window_size
    if not isinstance(sides, (tuple, list)) or len(sides) != 2:
        problem = f"window_size is {window_size!r}, but must be a pair (left, right)"
        fail(function, problem, "for the last W tokens, the query's own included, pass (W - 1, 0)")
    return sides[0], sides[1]


def translate(
    function: str,
    dialect: Dialect,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    *,
    cu_seqlens_q: Tensor | None,
    packed_k: bool,
    cached: bool,
) -> Translated:
    qv, descales = options.qv, fp8.Descales(*options.descales)
    heads_last = dialect.latent_layout and qv is not None
    if dialect.latent_layout and k is v and Dims(function).rank("v", v) and v.shape[-1] == _LATENT_DIM:
        q, qv, heads_last = q if qv is None else qv, None, True  # FA4 reads this as a latent cache with no rotary part
    x = usual_ranks(
        function, q, k, v, qv, options.out, packed_q=cu_seqlens_q is not None, packed_k=packed_k, cached=cached
    )
    x = fp8.widen_queries(function, x, descales)
    splits = options.num_splits
    keywords: PagedOptions = {
        "cu_seqlens_q": cu_seqlens_q,
        "causal": options.causal,
        "window": dialect.window(*_window_sides(function, options.window_size), options.causal),
        "chunk": options.attention_chunk or None,
        "scale": options.softmax_scale,
        "softcap": options.softcap,
        "sinks": options.sinks,
        "qv": x.qv,
        "k_scale": fp8.score_scale(function, x, cu_seqlens_q, descales),
        "v_scale": descales.v,
        "num_splits": None if splits is None or (is_int(splits) and splits < 1) else splits,
        "out": x.out,
    }
    return Translated(x, keywords, heads_last)
