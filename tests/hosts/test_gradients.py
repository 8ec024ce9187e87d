"""Training, and a forward pass that needs gradients, give what the stock model gives."""

import copy

import pytest
import torch

from plait.core.op import record_choices
from plait.hosts.transformers import enable
from tests.hosts.models import CACHE, MODELS, PADDINGS, on, padding_mask, tiny_model, tokens
from tests.support import DEVICE, assert_close


def learn(model, **inputs):
    """The logits and gradients, and the ops that plait ran."""
    torch.manual_seed(1)
    with torch.enable_grad(), record_choices() as choices:
        logits = model(**inputs).logits
        logits.square().mean().backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters() if parameter.grad is not None]
    return logits.detach(), torch.cat(gradients), [choice.op for choice in choices]


def assert_learns_as_stock(model, switch=enable, **inputs):
    twin = copy.deepcopy(model)
    switch(twin)
    (logits, gradients, ops), expected = learn(twin, **inputs), learn(model, **inputs)
    assert_close(logits, expected[0])
    assert_close(gradients, expected[1])
    return ops


def padded(padding):
    mask = padding_mask(*PADDINGS[padding])
    return {"input_ids": tokens(*mask.shape), "attention_mask": mask}


@pytest.mark.parametrize("name", MODELS)
def test_a_forward_pass_with_autograd_on(name):
    assert assert_learns_as_stock(tiny_model(name), **padded("holes")) == []


@pytest.mark.parametrize(("name", "stock"), [("llama", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager")])
def test_without_enable_the_stock_attention_is_one_that_fits_the_model(name, stock):
    model = tiny_model(name)
    model.set_attn_implementation(stock)
    assert_learns_as_stock(model, lambda twin: twin.set_attn_implementation("plait"), **padded("left"))


def test_any_other_stock_attention_is_given_its_own_name_and_mask(monkeypatch):
    from transformers import AttentionInterface, AttentionMaskInterface

    names = []

    def attend(module, *arguments, **keywords):
        names.append(module.config._attn_implementation)
        return AttentionInterface()["sdpa"](module, *arguments, **keywords)

    monkeypatch.setitem(AttentionInterface._global_mapping, "other", attend)
    monkeypatch.setitem(AttentionMaskInterface._global_mapping, "other", AttentionMaskInterface()["sdpa"])
    model = tiny_model("llama")
    model.set_attn_implementation("other")
    assert_learns_as_stock(model, **padded("left"))
    assert names == ["other"] * 4


@pytest.mark.parametrize(
    ("trained", "on_plait"),
    [
        ("lm_head", 3),
        ("layers.2.linear_attn.A_log", 2),
        ("layers.1.self_attn.o_proj", 2),
        ("layers.1.self_attn.v_proj", 1),
        ("layers.0.linear_attn.norm", 0),
    ],
)
def test_frozen_layers_before_the_first_trained_weight_stay_on_plait(trained, on_plait):
    model = tiny_model("qwen3_5_text")
    model.set_attn_implementation("sdpa")  # like plait, and unlike eager, it gives zeros where a query sees no key
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    ops = assert_learns_as_stock(model, **padded("left"))
    assert ops.count("delta_prefill") + ops.count("attention") == on_plait


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")  # 5.17 has no other
@pytest.mark.parametrize("reentrant", [False, True])
def test_training_with_dropout_and_checkpoints(reentrant):
    model = tiny_model("qwen3_5_text", attention_dropout=0.5).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert assert_learns_as_stock(model, use_cache=False, **padded("left")) == []


def test_gradients_reach_a_trained_state_through_frozen_layers():
    model, ids, gradients = tiny_model("qwen3_5_text").requires_grad_(False), tokens(1, 9), []
    for switch in (lambda model: None, enable):
        switch(model)
        cache = model(ids[:, :5])[CACHE]
        with torch.enable_grad():
            shift = torch.zeros_like(cache.layers[2].conv_states[0], requires_grad=True)
            cache.layers[2].conv_states[0] = cache.layers[2].conv_states[0] + shift
            cache.layers[2].update_recurrent_state = lambda *_, **__: None  # it would overwrite what autograd saved
            gradients += torch.autograd.grad(model(ids[:, 5:], **on(cache)).logits.sum(), shift)
    assert_close(*gradients)


@pytest.mark.parametrize(
    ("name", "changes", "keywords"),
    [
        ("llama", {}, {"attention_mask": torch.randn(1, 1, 4, 4)}),
        ("llama", {}, {"position_ids": torch.tensor([[0, 1, 0, 1]]), "use_cache": False}),
        ("llama", {}, {"output_attentions": True}),
        ("llama4_text", {"attention_chunk_size": 2, "moe_layers": [], "intermediate_size_mlp": 8}, {}),
    ],
)
def test_what_inference_refuses_can_be_trained_on(name, changes, keywords):
    model = tiny_model(name, **changes).requires_grad_(False)
    model.model.layers[1].requires_grad_(True)
    keywords = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in keywords.items()}
    assert_learns_as_stock(model, input_ids=tokens(1, 4), **keywords)
