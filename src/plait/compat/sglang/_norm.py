"""SGLang's gated LayerNorm and RMSNorm, from `fla.layernorm_gated`."""

from torch import Size, Tensor

from plait.compat._errors import on_behalf_of, refuse
from plait.core.checks import Dims, is_int
from plait.core.shortcut import shortcut
from plait.delta.norm import grouped_norm

_FUNCTION = "rms_norm_gated"


@shortcut
def rms_norm_gated(
    *,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
    is_rms_norm: bool = False,
    activation: str = "swish",
) -> Tensor:
    """LayerNorm, or RMSNorm if `is_rms_norm`, over each group of x's last axis. Returns a new tensor like x.

    The activation of z scales the result, or the input if `norm_before_gate` is false. z is shaped like x, or is
    [tokens, heads, dim] for an x of [tokens * heads, dim].
    """
    if z is not None and activation not in ("swish", "silu", "sigmoid"):
        refuse(_FUNCTION, "pass 'swish', 'silu' or 'sigmoid'", **{f"activation={activation!r}": True})
    with on_behalf_of(_FUNCTION, {}, AssertionError):
        dims = Dims(_FUNCTION)
        if dims.rank("x", x) == 0 or x.shape[-1] == 0:
            dims.fail(f"x has shape {list(x.shape)}, but needs a last axis of at least 1")
        dim = x.shape[-1]
        group_size = dim if group_size is None else group_size
        if not is_int(group_size) or group_size < 1 or dim % group_size:
            dims.fail(f"group_size is {group_size}, but must divide x's last axis of {dim}", "None means all of it")
        dims.bind("dim", dim, "x")
        dims.check("weight", weight, "dim")
        dims.optional("bias", bias, "dim")
        # The axis before the last stays apart, so that a slice of a wider projection is not copied.
        shape = x.shape if z is None else _check_gate(dims, x, z)
        groups = (dim // group_size, group_size)
        axes = (shape[:-2].numel(), shape[-2:-1].numel(), *groups)
        out = grouped_norm(
            x.reshape(axes),
            None if z is None else z.reshape(axes),
            weight.view(groups),
            None if bias is None else bias.view(groups),
            eps=eps,
            activation="sigmoid" if activation == "sigmoid" else "silu",
            centered=not is_rms_norm,
            gate_first=not norm_before_gate,
        )
    return out.view(x.shape)


def _check_gate(dims: Dims, x: Tensor, z: Tensor) -> Size:
    by_head = dims.rank("z", z) == 3 and x.shape == (z.shape[0] * z.shape[1], z.shape[2])
    if z.shape != x.shape and not by_head:
        dims.fail(f"z has shape {list(z.shape)}, but x has {list(x.shape)}", "pass z.view(x.shape)")
    return z.shape
