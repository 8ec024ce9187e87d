"""Finds a model's config.json, and reads the shapes of its mixers from it, without importing the model's code."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

from plait.core.checks import fail, is_int
from plait.startup.model import Attention, Linear, Model, Residuals

_FILE = "config.json"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")
_LINEAR_TYPE = "linear_attention"
_FULL_EVERY = 4  # layers, where a hybrid's config does not list them
# Hybrids of other kinds, such as Mamba's, also call their layers linear.
_GDN_KEYS = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")


def _refuse(problem: str, fix: str = "") -> NoReturn:
    fail("warmup", problem, fix)


def _download(name: str) -> Path:
    try:
        from huggingface_hub import hf_hub_download
    except ImportError:
        _refuse(f"there is no file or folder {name}", "to fetch a model's config by name, pip install huggingface_hub")
    try:
        return Path(hf_hub_download(name, _FILE))
    except Exception as error:  # each HTTP client has errors of its own
        problem = f"there is no file or folder {name}, and the Hugging Face Hub gave no {_FILE} for it"
        _refuse(f"{problem} ({type(error).__name__})", "check the name, or log in if the model is gated")


def _read(source: str | os.PathLike[str]) -> Any:
    path = Path(source).expanduser()
    if path.is_dir():
        path /= _FILE
    elif not path.exists() and path.suffix != ".json" and _HUB_NAME.fullmatch(str(source)):
        path = _download(str(source))
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        _refuse(f"cannot read {path} ({error.strerror})", f"pass a {_FILE}, its folder or a name on the Hub")
    except ValueError as error:
        _refuse(f"{path} is not JSON ({error})", f"pass the model's {_FILE}")


def load_config(source: Any) -> Mapping[str, Any]:
    """That of the text model, from a path, a name on the Hub, a dictionary, or Transformers' config or model."""
    config = _read(source) if isinstance(source, (str, os.PathLike)) else getattr(source, "config", source)
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(config, Mapping):
        _refuse(f"the model's config must be a mapping, got {type(config).__name__}", f"pass a {_FILE}")
    text = config.get("text_config")
    if not isinstance(text, Mapping):
        return config
    return {name: config[name] for name in ("dtype", "torch_dtype") if config.get(name)} | {
        name: value for name, value in text.items() if value is not None
    }


def _size(config: Mapping[str, Any], name: str, default: int | None = None) -> int:
    value = default if config.get(name) is None else config[name]
    if value is None:
        _refuse(f"the config has no {name}", f"pass the whole {_FILE} of a language model")
    if not is_int(value) or value <= 0:
        _refuse(f"the config's {name} must be a positive integer, got {value!r}")
    return int(value)


def _number(config: Mapping[str, Any], name: str) -> float | None:
    value = config.get(name)
    if value is not None and not (is_int(value) or isinstance(value, float)):
        _refuse(f"the config's {name} must be a number, got {value!r}")
    return None if value is None else float(value)


def _kda_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Kimi's checkpoints nest them, and Transformers saves them flat."""
    nested = config.get("linear_attn_config") or {}
    if not isinstance(nested, Mapping):
        _refuse(f"the config's linear_attn_config must be a mapping, got {nested!r}")
    flat = {"num_heads": "linear_num_heads", "head_dim": "linear_head_dim"}
    flat["short_conv_kernel_size"] = "linear_conv_kernel_dim"
    return {name: config.get(other) for name, other in flat.items()} | dict(nested)


def _count_linear(config: Mapping[str, Any], layers: int, listed: Any = None) -> int:
    if isinstance(types := config.get("layer_types"), list):
        return types.count(_LINEAR_TYPE)
    if isinstance(listed, list):
        return len(listed)
    return layers - layers // _size(config, "full_attention_interval", _FULL_EVERY)


def _linear(config: Mapping[str, Any], layers: int) -> Linear | None:
    if any(config.get(name) is not None for name in _GDN_KEYS):
        key_heads, value_heads, key_dim, value_dim = (_size(config, name) for name in _GDN_KEYS)
        if value_heads % key_heads:
            _refuse(f"the config's {key_heads} linear key heads do not divide its {value_heads} value heads")
        width, doubled = _size(config, "linear_conv_kernel_dim", 4), config.get("linear_allow_neg_eigval")
        sizes = key_heads, value_heads, key_dim, value_dim, width
        return Linear(_count_linear(config, layers), "gdn", *sizes, None, "double_sigmoid" if doubled else "sigmoid")
    if config.get("linear_attn_config") or config.get("linear_num_heads"):
        kda = _kda_settings(config)
        heads, dim, width = _size(kda, "num_heads"), _size(kda, "head_dim"), _size(kda, "short_conv_kernel_size", 4)
        count = _count_linear(config, layers, kda.get("kda_layers"))
        return Linear(count, "kda", heads, heads, dim, dim, width, _number(kda, "gate_lower_bound"))
    if _count_linear(config, 0):
        _refuse(f"the model has linear layers, but its config has no {_GDN_KEYS[0]}", "plait runs only GDN and KDA")
    return None


def _attention(config: Mapping[str, Any], layers: int) -> Attention:
    heads = _size(config, "num_attention_heads")
    if config.get("kv_lora_rank") is not None:
        rest = _size(config, "qk_rope_head_dim")
        dims = _size(config, "qk_nope_head_dim") + rest, _size(config, "v_head_dim")
        return Attention(layers, heads, heads, *dims, latent=(_size(config, "kv_lora_rank"), rest))
    kv_heads = _size(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        _refuse(f"the config's {kv_heads} KV heads do not divide its {heads} attention heads")
    dim = _size(config, "head_dim", None if config.get("head_dim") else _size(config, "hidden_size") // heads)
    softcap, sinks = _number(config, "attn_logit_softcapping"), config.get("model_type") == "gpt_oss"
    return Attention(layers, heads, kv_heads, dim, _size(config, "v_head_dim", dim), softcap=softcap, sinks=sinks)


def read_model(config: Mapping[str, Any]) -> Model:
    layers = _size(config, "num_hidden_layers")
    linear, residuals = _linear(config, layers), None
    linear_layers = linear.layers if linear else 0
    if config.get("attn_res_block_size") is not None:
        residuals = Residuals(layers, _size(config, "hidden_size"), _size(config, "attn_res_block_size"))
    attention = _attention(config, layers - linear_layers) if linear_layers < layers else None
    return Model(linear if linear_layers else None, attention, residuals, config)
