"""The benchmark's models, as configs in the forms that their checkpoints have, less what no mixer reads."""

from typing import Any, NamedTuple

from plait.startup.config import load_config, read_model
from plait.startup.model import Model


class Rank(NamedTuple):
    """One of `tp` tensor-parallel ranks."""

    config: dict[str, Any]
    tp: int = 1

    @property
    def shapes(self) -> Model:
        return read_model(load_config(self.config)).sharded(self.tp)


def _kimi(hidden: int, layers: int, heads: int, **linear: Any) -> dict[str, Any]:
    full = sorted({*range(4, layers, 4), layers})
    kda = [layer for layer in range(1, layers) if layer not in full]
    linear |= {"kda_layers": kda, "full_attn_layers": full, "num_heads": heads, "head_dim": 128}
    return {
        "model_type": "kimi_linear",
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "linear_attn_config": linear | {"short_conv_kernel_size": 4},
    }


QWEN_35B = {
    "model_type": "qwen3_5_moe",
    "text_config": {
        "model_type": "qwen3_5_moe_text",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "full_attention_interval": 4,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    },
}
KIMI_LINEAR = _kimi(2304, 27, 32)
KIMI_K3 = {
    "model_type": "kimi_k3",
    "text_config": _kimi(7168, 93, 96, gate_lower_bound=-5.0) | {"attn_res_block_size": 12},
}
MODELS = {"Qwen3.5-35B-A3B": Rank(QWEN_35B), "Kimi Linear": Rank(KIMI_LINEAR), "Kimi K3 TP8": Rank(KIMI_K3, 8)}
