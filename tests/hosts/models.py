"""Tiny random models. Their weights are large enough that a wrong mixer shows in the logits."""

import inspect

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, LlamaModel

from tests.support import DEVICE, assert_close

CACHE = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
VOCABULARY = 96
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# A linear layer comes last as well as first, so that padding's attention output can reach a recurrent state.
HYBRID = {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
GDN = HYBRID | {
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 128,
}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN_MOE = GDN | EXPERTS | {"shared_expert_intermediate_size": 32}
WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "qwen3_5_text": GDN,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE,
    "kimi_linear": HYBRID | EXPERTS | {"num_key_value_heads": 2, "kv_lora_rank": 32, "linear_num_heads": 2},
    "olmo_hybrid": GDN | {"linear_key_head_dim": 96, "linear_value_head_dim": 192},
    "llama": {},
    "gpt2": {"hidden_size": 128, "head_dim": None},
    "gemma2": WINDOWED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": WINDOWED | {"num_local_experts": 2, "num_experts_per_tok": 2},
}
HYBRIDS = [name for name, sizes in MODELS.items() if "linear_attention" in sizes.get("layer_types", ())]
PADDINGS = {
    "none": ["xxxxxxxxxxxxxxxxxxx"] * 2,
    "left": ["xxxxxxxxxxxxxxxxxxx", "........xxxxxxxxxxx"],
    "right": ["xxxxxxxxxxxxxxxx...", "xxxxxxxxxxxxxxxxxxx"],
    "holes": ["..xx.xxxxxxxx..xxxx", "x......xxxxxxxxx.x."],
}


def tiny_config(name, **changes):
    return AutoConfig.for_model(name, **COMMON | MODELS.get(name, {}) | changes)


def tiny_model(name, factory=AutoModelForCausalLM, **changes):
    """On Transformers' eager attention, the only one of its own that has softcap and sinks everywhere."""
    model = factory.from_config(
        tiny_config(name, **changes), attn_implementation="eager", experts_implementation="eager"
    )
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("A_log"):  # the stock decay forgets all but the last token or two
            parameter.data.uniform_(-4, -1)
        if parameter_name.endswith("sinks"):
            parameter.data.uniform_(1, 4)
        if parameter_name.endswith(("_attn.norm.weight", "o_norm.weight", "dt_bias")):  # they start out all alike
            parameter.data.uniform_(0.5, 1.5)
    return model.to(DEVICE).eval()


def tiny_qwen_with_vision():
    """Qwen3.5 as it is published. Token 1 stands for a piece of an image."""
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 1, "intermediate_size": 32, "out_hidden_size": 64}
    vision |= {"patch_size": 2, "temporal_patch_size": 1, "initializer_range": 0.2}
    config = AutoConfig.for_model("qwen3_5", text_config=COMMON | GDN, vision_config=vision, image_token_id=1)
    return AutoModelForImageTextToText.from_config(config).to(DEVICE).eval()


def tokens(batch, length):
    return torch.randint(2, VOCABULARY, (batch, length)).to(DEVICE)


def padding_mask(*rows):
    return torch.tensor([[mark == "x" for mark in row] for row in rows], device=DEVICE).long()


def on(cache):
    """The keyword that passes a cache, by this version's name for it."""
    return {CACHE: cache}


def generate(model, ids, max_new_tokens=3, **options):
    outputs = {"output_logits": True, "return_dict_in_generate": True}
    options = {"disable_compile": "compile_config" not in options} | options
    return model.generate(ids, max_new_tokens=max_new_tokens, do_sample=False, **outputs, **options)


def assert_same_generation(actual, expected):
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
