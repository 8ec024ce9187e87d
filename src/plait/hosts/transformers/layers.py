"""How each model's linear-attention layer gets from its hidden states to the arguments of the delta rule."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from plait import Gate
from plait.delta.options import BetaGate


class Projections(NamedTuple):
    """Each tensor starts with [batch, tokens]."""

    qkv: tuple[Tensor, ...]  # before the convolution: the three, or one tensor with all their channels
    g: Tensor  # raw, as is beta
    beta: Tensor
    z: Tensor
    gate: Gate
    beta_gate: BetaGate = "sigmoid"


class Heads(NamedTuple):
    keys: int
    key_dim: int
    values: int
    value_dim: int


class Kind(NamedTuple):
    project: Callable[[Any, Tensor], Projections]
    heads: Callable[[Any], Heads]
    norm: str
    output: str
    others: str  # its remaining modules and parameters
    absorbed: tuple[str, ...] = ()  # modules besides the convolution and the norm whose work the kernels do


def _gdn_heads(layer: Any) -> Heads:
    return Heads(layer.num_k_heads, layer.head_k_dim, layer.num_v_heads, layer.head_v_dim)


def _kda_heads(layer: Any) -> Heads:
    return Heads(layer.num_heads, layer.head_dim, layer.num_heads, layer.head_dim)


def _qwen3_5(layer: Any, x: Tensor) -> Projections:
    gate = Gate(layer.A_log, layer.dt_bias)
    return Projections((layer.in_proj_qkv(x),), layer.in_proj_a(x), layer.in_proj_b(x), layer.in_proj_z(x), gate)


def _qwen3_next(layer: Any, x: Tensor) -> Projections:
    """Its projections keep each key head together with that head's value heads."""
    heads, key_dim, group = layer.num_k_heads, layer.head_k_dim, layer.num_v_heads // layer.num_k_heads
    widths = key_dim, key_dim, group * layer.head_v_dim, group * layer.head_v_dim
    q, k, v, z = layer.in_proj_qkvz(x).unflatten(2, (heads, -1)).split_with_sizes(widths, 3)
    beta, g = layer.in_proj_ba(x).unflatten(2, (heads, 2, group)).unbind(3)
    return Projections((q, k, v), g.flatten(2), beta.flatten(2), z, Gate(layer.A_log, layer.dt_bias))


def _olmo_hybrid(layer: Any, x: Tensor) -> Projections:
    qkv, gate = (layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)), Gate(layer.A_log, layer.dt_bias)
    beta_gate: BetaGate = "double_sigmoid" if layer.allow_neg_eigval else "sigmoid"
    return Projections(qkv, layer.a_proj(x), layer.b_proj(x), layer.g_proj(x), gate, beta_gate)


def _kimi_linear(layer: Any, x: Tensor) -> Projections:
    qkv, forget = (layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)), layer.forget_gate
    g = forget.f_b_proj(forget.f_a_proj(x)).unflatten(2, (-1, layer.head_dim))
    gate = Gate(forget.A_log.flatten(), forget.dt_bias)
    return Projections(qkv, g, layer.b_proj(x), layer.g_b_proj(layer.g_a_proj(x)), gate)


_QWEN3_5 = Kind(_qwen3_5, _gdn_heads, "norm", "out_proj", "in_proj_qkv in_proj_z in_proj_a in_proj_b")
KINDS = {
    "Qwen3_5GatedDeltaNet": _QWEN3_5,
    "Qwen3_5MoeGatedDeltaNet": _QWEN3_5,
    "Qwen3NextGatedDeltaNet": Kind(_qwen3_next, _gdn_heads, "norm", "out_proj", "in_proj_qkvz in_proj_ba"),
    "OlmoHybridGatedDeltaNet": Kind(
        _olmo_hybrid, _gdn_heads, "o_norm", "o_proj", "q_proj k_proj v_proj a_proj b_proj g_proj allow_neg_eigval"
    ),
    "KimiLinearDeltaAttention": Kind(
        _kimi_linear, _kda_heads, "o_norm", "o_proj", "q_proj k_proj v_proj b_proj g_a_proj g_b_proj", ("forget_gate",)
    ),
}

_SETTINGS = """
    training forward layer_idx layer_type hidden_size num_heads num_k_heads num_v_heads head_dim head_k_dim head_v_dim
    key_dim value_dim qkv_dim conv_dim conv_kernel_size activation eps layer_norm_epsilon variance_epsilon
"""
_WEIGHTS = "conv1d A_log dt_bias weight f_a_proj f_b_proj"


def _members(module: nn.Module) -> set[str]:
    names = {*vars(module), *module._modules, *module._parameters, *module._buffers}
    return {name for name in names if not name.startswith("_")}


def _is_transformers_code(function: Any) -> bool:
    """Through all its decorators, one of which comes from the `kernels` package."""
    if not getattr(function, "__globals__", {}).get("__name__", "").startswith(("transformers.", "kernels.")):
        return False
    return not hasattr(function, "__wrapped__") or _is_transformers_code(function.__wrapped__)


def kind_of(layer: Any) -> Kind | None:
    """None if the layer has anything that plait has not heard of, as an option from a later version would be."""
    kind = KINDS.get(type(layer).__name__)
    if kind is None or layer.activation not in ("silu", "swish"):
        return None
    inner = kind.norm, *kind.absorbed
    required = {"conv1d", kind.output, *inner, *kind.others.split()}
    if not required <= _members(layer):
        return None
    known = required.union(_SETTINGS.split(), _WEIGHTS.split())
    modules = [layer, *(getattr(layer, name) for name in inner)]
    plain = all(_members(module) <= known and _is_transformers_code(type(module).forward) for module in modules)
    return kind if plain and getattr(modules[1], "activation", None) in ("silu", "sigmoid") else None
