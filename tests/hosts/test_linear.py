"""A linear-attention layer does little besides plait's ops, unless something unusual needs the stock code."""

import pytest
import torch
from transformers import DynamicCache

import plait
from plait.core.op import record_choices
from plait.hosts.transformers import disable, enable
from tests.hosts.models import CACHE, HYBRIDS, assert_same_generation, generate, on, tiny_model, tokens
from tests.hosts.watching import Ops, record_calls
from tests.support import assert_close


def first_mixer(model):
    return getattr(model.model.layers[0], "linear_attn", None) or model.model.layers[0].self_attn


def work_of_first_mixer(model, ids, cache):
    ops, layer = Ops(), first_mixer(model)
    with (
        layer.register_forward_pre_hook(lambda *_: ops.__enter__() and None),
        layer.register_forward_hook(lambda *_: ops.__exit__(None, None, None), always_call=True),
    ):
        model(ids, **on(cache))
    return [name for name in ops.work if name not in ("mm", "add_")]  # later versions count the tokens


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_warm_layer_is_its_projections_and_plaits_ops(name):
    model = tiny_model(name)
    enable(model)
    cache = model(tokens(2, 5))[CACHE]
    convolutions = ["causal_conv"] * (1 if name.startswith("qwen3_5") else 3)
    assert work_of_first_mixer(model, tokens(2, 7), cache) == [*convolutions, "delta_prefill", "gated_norm"]
    assert work_of_first_mixer(model, tokens(2, 1), cache) == ["delta_decode"]


@pytest.mark.parametrize("name", HYBRIDS)
def test_the_cache_is_left_as_the_stock_layer_leaves_it(name):
    heads = {} if name == "kimi_linear" else {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    model, ids = tiny_model(name, **heads), tokens(2, 9)
    expected = generate(model, ids)
    enable(model)
    actual = generate(model, ids)
    assert_same_generation(actual, expected)
    ours, stock = (dict(vars(result[CACHE].layers[0])) for result in (actual, expected))
    for states in ("conv_states", "recurrent_states"):
        assert_close(ours.pop(states)[0], stock.pop(states)[0])
    assert ours == stock

    disable(model)
    assert_close(*(model(ids[:, :1], **on(result[CACHE])).logits for result in (actual, expected)))


@pytest.mark.parametrize("cache", [None, "static"])
def test_every_call_of_a_real_layer_fits_a_hopper_kernel(cache, monkeypatch):
    from plait.delta.calls import DecodeCall, PrefillCall
    from plait.delta.hopper import decode, prefill
    from plait.softmax.calls import AttentionCall
    from plait.softmax.hopper import choices

    checks = {DecodeCall: decode.why_not, PrefillCall: prefill.why_not, AttentionCall: choices.why_not}
    model, ids = tiny_model("qwen3_5_text", linear_key_head_dim=128, head_dim=256).bfloat16(), tokens(2, 9)
    enable(model)
    calls = record_calls(monkeypatch)
    with plait.use_backend("torch"):
        generate(model, ids, attention_mask=(ids > 9).long().sort().values, cache_implementation=cache)
    reasons = {(type(call), checks[type(call)](call)) for call in calls if type(call) in checks}
    assert reasons == {(kind, None) for kind in checks}


def double_the_norm(layer):
    layer.norm.register_forward_hook(lambda module, inputs, output: 2 * output)


def swap_the_norm(layer):
    class Shifted(type(layer.norm)):
        def forward(self, x, z):
            return super().forward(x, z) + 1

    layer.norm.__class__ = Shifted


def add_an_option(layer):
    layer.clips_its_state = False


@pytest.mark.parametrize("change", [double_the_norm, swap_the_norm, add_an_option])
def test_a_layer_that_is_not_as_plait_knows_it_keeps_its_own_forward(change):
    model, ids = tiny_model("qwen3_5_text"), tokens(1, 9)
    for layer in model.model.layers[::2]:
        change(layer.linear_attn)
    expected = generate(model, ids)
    enable(model)
    with record_choices() as choices:
        assert_same_generation(generate(model, ids), expected)
    assert {choice.op for choice in choices} == {"causal_conv", "delta_prefill", "delta_decode", "attention"}


def test_a_hook_that_comes_later_is_called():
    model, ids, gates = tiny_model("kimi_linear"), tokens(1, 9), []
    expected = generate(model, ids)
    enable(model)
    first_mixer(model).forget_gate.register_forward_hook(lambda module, inputs, output: gates.append(output))
    assert_same_generation(generate(model, ids), expected)
    assert len(gates) == 3


def test_a_cache_of_another_class_sees_every_state():
    class Forgetful(DynamicCache):
        def update_recurrent_state(self, state, *arguments, **keywords):
            return super().update_recurrent_state(state / 2, *arguments, **keywords)

    model, ids = tiny_model("qwen3_5_text"), tokens(1, 9)
    expected = generate(model, ids, **on(Forgetful(config=model.config)))
    assert not torch.allclose(expected.logits[-1], generate(model, ids).logits[-1])
    enable(model)
    assert_same_generation(generate(model, ids, **on(Forgetful(config=model.config))), expected)
