"""The public attention-residual function."""

from torch import Tensor

from plait.core.checks import Dims
from plait.core.op import Op
from plait.core.shortcut import shortcut
from plait.residual import eager, samples
from plait.residual.calls import ResidualCall
from plait.residual.checks import checked_call

MIX = Op(
    "attn_residual",
    ResidualCall,
    writes=("bank", "out", "prefix_out", "scores", "copies"),
    eager=eager.mix,
    portable="plait.residual.portable.mix",
    hopper="plait.residual.hopper.mix",
    samples=samples.mixes_like,
    in_place=(("out", "prefix"), ("out", "addend"), ("prefix_out", "prefix"), ("prefix_out", "addend")),
)


@shortcut
def attn_residual(
    prefix: Tensor,
    bank: Tensor,
    score_weight: Tensor,
    norm_weight: Tensor | None = None,
    *,
    nvb: int,
    eps: float = 1e-6,
    norm_eps: float | None = None,
    addend: Tensor | None = None,
    prefix_out: Tensor | None = None,
    write_prefix: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Mixes each token's first `nvb` bank rows and its prefix by softmax, in one pass. Returns `out`, like prefix.

    prefix is [tokens, hidden] and bank [tokens, rows, hidden], both bf16, fp16 or fp32. A row's score is its
    RMS-normalised dot product with `score_weight` [hidden]. With `norm_weight` [hidden] the mix is RMS-normalised too,
    using `norm_eps`, which defaults to `eps`.

    `addend` is first added to the prefix, and the sum rounded to its dtype. That prefix is also stored in `prefix_out`
    if given, and in `bank[:, nvb]` with `write_prefix`. `out` or `prefix_out` may be `prefix` or `addend` itself.
    """
    call = checked_call(
        Dims("attn_residual"),
        *(prefix, bank, score_weight, norm_weight),
        nvb=nvb,
        eps=eps,
        norm_eps=norm_eps,
        addend=addend,
        prefix_out=prefix_out,
        write_prefix=write_prefix,
        out=out,
    )
    MIX(call)
    return call.out
