"""What enable and disable touch, and what they refuse."""

import copy
import functools

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import plait
from plait.core.op import record_choices
from plait.hosts.transformers import disable, enable
from tests.hosts.models import (
    CACHE,
    PADDINGS,
    assert_same_generation,
    generate,
    on,
    padding_mask,
    tiny_config,
    tiny_model,
    tokens,
)
from tests.support import DEVICE, assert_close

QWEN_OPS = ["causal_conv", "delta_prefill", "gated_norm", "attention", "causal_conv", "delta_prefill", "gated_norm"]
HALVES = torch.tensor([0, 2, 4])
PACKED = {"cu_seq_lens_q": HALVES, "cu_seq_lens_k": HALVES}


def ops_run_by(model):
    with record_choices() as choices:
        model(tokens(1, 5))
    return [choice.op for choice in choices]


def test_enable_returns_what_it_replaced():
    linear = (
        "causal_conv1d_fn",
        "causal_conv1d_update",
        "chunk_kimi_delta_attention",
        "recurrent_kimi_delta_attention",
    )
    assert enable(tiny_model("kimi_linear")) == {
        "model.layers.0.self_attn": linear,
        "model.layers.1.self_attn": ("eager",),
        "model.layers.2.self_attn": linear,
    }


def test_disable_restores_everything_even_after_enabling_twice():
    model, ids = tiny_model("qwen3_5_text"), tokens(1, 9)
    logits, config = model(ids).logits, model.config
    attributes = [set(vars(module)) for module in model.modules()]
    assert enable(model) == enable(model)
    assert ops_run_by(model) == QWEN_OPS

    disable(model)
    disable(model)
    assert ops_run_by(model) == []
    assert torch.equal(model(ids).logits, logits)
    assert model.config is config
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_models_with_one_class_and_one_config_are_independent():
    config = tiny_config("qwen3_5_text")
    first, second = (AutoModelForCausalLM.from_config(config).to(DEVICE).eval() for _ in range(2))
    assert first.config is second.config
    enable(first)
    assert (ops_run_by(first), ops_run_by(second)) == (QWEN_OPS, [])
    assert config._attn_implementation == "sdpa"
    enable(second)
    disable(first)
    assert (ops_run_by(first), ops_run_by(second)) == ([], QWEN_OPS)


def test_a_deep_copy_has_its_own_weights_and_switch():
    model, ids = tiny_model("qwen3_5_text"), tokens(1, 9)
    expected = model(ids).logits
    enable(model)
    twin = copy.deepcopy(model)
    model.model.layers[0].linear_attn.conv1d.weight.zero_()
    assert_close(twin(ids).logits, expected)
    disable(twin)
    assert (ops_run_by(model), ops_run_by(twin)) == (QWEN_OPS, [])
    assert twin(ids, output_attentions=True).attentions


def test_config_edits_outlive_disable():
    model = tiny_model("llama")
    enable(model)
    model.resize_token_embeddings(100, mean_resizing=False)
    disable(model)
    assert model.config.vocab_size == 100
    assert ops_run_by(model) == []


def test_a_saved_model_loads_without_plait(tmp_path):
    model = tiny_model("qwen3_5_text")
    enable(model)
    model.save_pretrained(tmp_path)
    assert "plait" not in (tmp_path / "config.json").read_text()
    assert ops_run_by(AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE)) == []


def test_a_device_placement_wrapper_stays_outermost():
    model, calls = tiny_model("qwen3_5_text"), []
    layer = model.model.layers[0].linear_attn

    def place_and_run(*arguments, **keywords):
        calls.append(layer)
        return layer._old_forward(*arguments, **keywords)

    layer._old_forward, layer.forward = layer.forward, place_and_run
    enable(model)
    assert ops_run_by(model) == QWEN_OPS
    disable(model)
    assert ops_run_by(model) == []
    assert len(calls) == 2


def test_a_patched_layer_is_refused_before_anything_changes():
    model = tiny_model("qwen3_5_text")
    layer = model.model.layers[2].linear_attn
    layer.forward = functools.partial(layer.forward)
    with pytest.raises(plait.InputError, match=r"layers\.2\.linear_attn\.forward has already been replaced"):
        enable(model)
    assert ops_run_by(model) == []


def test_a_model_with_its_own_attention_code_is_refused():
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bloom", vocab_size=8))
    with pytest.raises(plait.InputError, match="BloomForCausalLM has no attention that Transformers can swap"):
        enable(model)


@pytest.mark.parametrize("switch", [enable, disable])
@pytest.mark.parametrize("thing", ["org/name", torch.nn.Linear(1, 1)])
def test_only_transformers_models_are_taken(switch, thing):
    with pytest.raises(plait.InputError, match="must be a Transformers model"):
        switch(thing)


@pytest.mark.parametrize("name", ["llama", "gpt2", "qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.zeros(1, 1, 4, 4)}, "custom attention mask"),
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]])}, "packed batch with only seq_idx"),
        ({"cu_seq_lens_q": HALVES}, "packed batch with only cu_seq_lens_q"),
        (PACKED, "packed batch with a cache"),
        (PACKED | {"use_cache": False, "attention_mask": torch.tensor([[0, 1, 1, 1]])}, "packed batch with padding"),
    ],
)
def test_what_plait_cannot_honour_is_an_error(name, keywords, message):
    model = tiny_model(name)
    enable(model)
    keywords = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in keywords.items()}
    with pytest.raises(NotImplementedError, match=f"{message}.*disable"):
        model(tokens(1, 4), **keywords)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"attention_dropout": 0.5}, "dropout"),
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("llama4_text", {"attention_chunk_size": 2, "moe_layers": [], "intermediate_size_mlp": 8}, "mask pattern"),
    ],
)
def test_settings_that_plait_cannot_honour_are_errors(name, changes, message):
    model = tiny_model(name, **changes).train()
    enable(model)
    with pytest.raises(NotImplementedError, match=message):
        model(tokens(1, 4))


def test_a_model_that_edits_its_mask_gets_a_clear_error():
    model = tiny_model("doge")
    enable(model)
    with pytest.raises(AttributeError, match="does not support models that work on their attention mask"):
        model(tokens(1, 4))


def test_a_packed_batch_is_refused_before_it_reaches_a_warm_cache():
    model, ids = tiny_model("qwen3_5_text"), tokens(1, 9)
    expected = model(ids).logits[:, 5:]
    enable(model)
    cache = model(ids[:, :5])[CACHE]
    with pytest.raises(NotImplementedError, match="packed batch with a cache"):
        model(ids[:, 5:], use_cache=False, **on(cache), **dict.fromkeys(PACKED, HALVES.to(DEVICE)))
    assert_close(model(ids[:, 5:], **on(cache)).logits, expected)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text", "kimi_linear"])
def test_sequences_packed_by_position_alone_are_refused(name):
    model = tiny_model(name)
    enable(model)
    with pytest.raises(NotImplementedError, match="position_ids that restart"):
        model(tokens(1, 4), position_ids=torch.tensor([[0, 1, 0, 1]], device=DEVICE), use_cache=False)


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("loaded_with_it", [False, True])
def test_the_attention_implementation_needs_no_enable(name, loaded_with_it, tmp_path):
    model, mask = tiny_model(name), padding_mask(*PADDINGS["left" if loaded_with_it else "holes"])
    ids = tokens(*mask.shape)
    expected = generate(model, ids, attention_mask=mask)
    if loaded_with_it:
        model.save_pretrained(tmp_path)
        options = {"attn_implementation": "plait", "experts_implementation": "eager"}
        model = AutoModelForCausalLM.from_pretrained(tmp_path, **options).to(DEVICE)
    else:
        model.set_attn_implementation("plait")
    with record_choices() as choices:
        assert_same_generation(generate(model, ids, attention_mask=mask), expected)
    assert len(choices) >= 6

    model.set_attn_implementation("eager")
    assert ops_run_by(model) == []


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"output_attentions": True}, "output_attentions"),
        ({"attention_mask": torch.zeros(1, 1, 4, 9)}, "custom attention mask"),
        ({"cu_seq_lens_q": HALVES}, "packed batch with only cu_seq_lens_q"),
        (PACKED, "packed batch with a cache"),
    ],
)
def test_the_attention_implementation_alone_refuses_as_clearly(keywords, message):
    model = tiny_model("llama")
    model.set_attn_implementation("plait")
    cache = model(tokens(1, 5))[CACHE]
    keywords = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in keywords.items()}
    with pytest.raises(NotImplementedError, match=f"{message}.*another attn_implementation"):
        model(tokens(1, 4), **on(cache), **keywords)


@pytest.mark.parametrize(("entries", "message"), [(3, "4 tokens on an attention_mask"), (5, "a mask for 5 keys on 4")])
def test_a_mask_of_another_length_is_refused(entries, message):
    model = tiny_model("llama")
    enable(model)
    with pytest.raises(NotImplementedError, match=message):
        model(tokens(1, 4), attention_mask=padding_mask("x" * entries), use_cache=False)


def test_a_model_with_its_own_attention_code_cannot_use_the_mask():
    config = AutoConfig.for_model("bloom", vocab_size=96)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="plait").to(DEVICE)
    with pytest.raises((NotImplementedError, AttributeError), match="models that work on their attention mask"):
        model(tokens(1, 4))
