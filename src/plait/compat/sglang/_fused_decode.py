"""SGLang's whole KDA decode step: convolution, recurrence and gated norm."""

from torch import Tensor

from plait.compat import _delta
from plait.compat._errors import on_behalf_of
from plait.core.checks import FLOATS, INDICES, Dims, fail
from plait.core.shortcut import shortcut
from plait.delta.ops import delta_decode
from plait.delta.options import Conv, Norm

_FUNCTION = "kda_fused_decode"
_ALIASES = {
    "q": "part of mixed_qkv",
    "g": "a",
    "beta": "b",
    "state": "ssm_states",
    "slots": "cache_indices",
    "conv": "((w_q_t.T, w_k_t.T, w_v_t.T), conv_states.mT, conv_bias)",
    "norm": "(onorm_g, onorm_weight, onorm_eps)",
}


def kda_fused_decode_covered(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_states: Tensor,
    ssm_states: Tensor,
    cache_indices: Tensor,
    onorm_g: Tensor,
) -> bool:
    """Whether `kda_fused_decode` takes these tensors. It has no limits on heads, float dtypes or strides."""
    return _why_not_covered(mixed_qkv, a, b, conv_states, ssm_states, cache_indices, onorm_g) is None


@shortcut
def kda_fused_decode(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_states: Tensor,
    w_q_t: Tensor,
    w_k_t: Tensor,
    w_v_t: Tensor,
    conv_bias: Tensor | None,
    A_log: Tensor,
    dt_bias: Tensor,
    onorm_g: Tensor,
    onorm_weight: Tensor,
    ssm_states: Tensor,
    cache_indices: Tensor,
    scale: float,
    onorm_eps: float,
    lower_bound: float | None = None,
) -> Tensor:
    """One KDA step from the projections to the normalised output, [1, batch, value_heads, value_dim].

    `mixed_qkv` has yet to pass through the convolution, whose weights are [width, channels] and whose pool
    `conv_states` is [slots, width - 1, channels]. Both pools are updated. The norm's gate is the sigmoid of `onorm_g`.
    A negative index is padding, which outputs zeros.
    """
    if problem := _why_not_covered(mixed_qkv, a, b, conv_states, ssm_states, cache_indices, onorm_g):
        fail(_FUNCTION, problem, "B is the rows of mixed_qkv, and ssm_states is read as [slots, HV, V, K]")
    (batch, channels), (_, heads, value_dim, key_dim) = mixed_qkv.shape, ssm_states.shape
    keys = (channels - heads * value_dim) // 2
    dims = Dims(_FUNCTION)
    dims.check("w_q_t", w_q_t, "width key_channels")
    dims.check("w_k_t", w_k_t, "width key_channels")
    dims.check("w_v_t", w_v_t, "width value_channels")
    q, k, v = mixed_qkv.split_with_sizes((keys, keys, heads * value_dim), 1)
    with on_behalf_of(_FUNCTION, _ALIASES):
        return delta_decode(
            q.view(batch, keys // key_dim, key_dim),
            k.view(batch, keys // key_dim, key_dim),
            v.view(batch, heads, value_dim),
            a.view(batch, heads, key_dim),
            b,
            ssm_states,
            slots=cache_indices,
            gate=_delta.raw_gate(A_log, dt_bias, lower_bound),
            beta_gate="sigmoid",
            scale=scale,
            conv=Conv((w_q_t.T, w_k_t.T, w_v_t.T), conv_states[:, : dims["width"] - 1].mT, conv_bias),
            norm=Norm(onorm_g.view(batch, heads, value_dim), onorm_weight, onorm_eps, "sigmoid"),
        ).unsqueeze(0)


# Upstream's name is that of a module too, and its callers reach both functions through it.
vars(kda_fused_decode).update(covered=kda_fused_decode_covered, kda_fused_decode=kda_fused_decode)


def _why_not_covered(
    mixed_qkv: Tensor,
    a: Tensor,
    b: Tensor,
    conv_states: Tensor,
    ssm_states: Tensor,
    cache_indices: Tensor,
    onorm_g: Tensor,
) -> str | None:
    for name, x, rank in (("mixed_qkv", mixed_qkv, 2), ("conv_states", conv_states, 3), ("ssm_states", ssm_states, 4)):
        if not isinstance(x, Tensor) or x.dim() != rank or x.dtype not in FLOATS:
            return f"{name} must be a float tensor of {rank} axes, got {_describe(x)}"
    (batch, channels), (slots, heads, value_dim, key_dim) = mixed_qkv.shape, ssm_states.shape
    both = channels - heads * value_dim
    if min(both, heads, value_dim, key_dim) <= 0 or both % (2 * key_dim) or heads % (both // (2 * key_dim)):
        return f"mixed_qkv has {channels} columns, which is not 2 * H * K + HV * V for an H that divides HV = {heads}"
    for name, x, axes, shape, dtypes in (
        ("a", a, "B, HV * K", (batch, heads * key_dim), FLOATS),
        ("b", b, "B, HV", (batch, heads), FLOATS),
        ("conv_states", conv_states, "slots, width - 1, channels", (slots, conv_states.shape[1], channels), FLOATS),
        ("cache_indices", cache_indices, "B", (batch,), INDICES),
        ("onorm_g", onorm_g, "B, HV * V", (batch, heads * value_dim), FLOATS),
    ):
        if not isinstance(x, Tensor) or x.shape != shape or x.dtype not in dtypes:
            kind = "an integer" if name == "cache_indices" else "a float"
            return f"{name} must be {kind} tensor of shape [{axes}] = {list(shape)}, got {_describe(x)}"
    return None


def _describe(x: object) -> str:
    return f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
