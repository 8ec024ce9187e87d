"""An enabled model gives the stock model's logits and tokens."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, DataCollatorWithFlattening

import plait
from plait.core.op import record_choices
from plait.hosts.transformers import enable, functions
from tests.hosts.models import (
    CACHE,
    MODELS,
    PADDINGS,
    assert_same_generation,
    generate,
    on,
    padding_mask,
    tiny_model,
    tiny_qwen_with_vision,
    tokens,
)
from tests.support import DEVICE, assert_close, ints

# The interpreter is slow, so there the kernels meet each kind of layer and each way of masking, not every pair.
ON_KERNELS = [("qwen3_5_text", "left"), ("kimi_linear", "none"), ("gemma2", "holes"), ("gpt_oss", "right")]
CASES = [("torch", name, padding) for name in MODELS for padding in PADDINGS]
CASES += [("triton", *case[1:]) for case in CASES if DEVICE == "cuda" or case[1:] in ON_KERNELS]


@pytest.mark.parametrize(("backend_name", "name", "padding"), CASES)
def test_logits_and_greedy_tokens_are_stock(backend_name, name, padding):
    model, mask = tiny_model(name), padding_mask(*PADDINGS[padding])
    ids, real = tokens(*mask.shape), mask.bool()
    logits = model(ids, attention_mask=mask, use_cache=False).logits
    generation = generate(model, ids, attention_mask=mask)

    enable(model)
    with plait.use_backend(backend_name), record_choices() as choices:
        assert_close(model(ids, attention_mask=mask, use_cache=False).logits[real], logits[real])
        assert_same_generation(generate(model, ids, attention_mask=mask), generation)
    ops = {choice.op for choice in choices}
    assert any("attention" in op for op in ops)
    if "linear_attention" in MODELS[name].get("layer_types", ()):
        assert {"causal_conv", "delta_prefill", "delta_decode"} <= ops


@pytest.mark.parametrize("name", ["qwen3_5_text", "qwen3_next", "kimi_linear", "olmo_hybrid", "gemma2"])
@pytest.mark.parametrize("warmed_by_plait", [False, True])
def test_16_tokens_after_a_warm_cache_match_one_at_a_time(name, warmed_by_plait):
    model, ids = tiny_model(name), tokens(2, 65 + 16 + 1)
    cache = model(ids[:, :65])[CACHE]
    expected = torch.cat([model(token, **on(cache)).logits for token in ids[:, 65:].split(1, 1)], 1)

    if warmed_by_plait:
        enable(model)
    cache = model(ids[:, :65])[CACHE]
    enable(model)
    actual = torch.cat([model(piece, **on(cache)).logits for piece in ids[:, 65:].split(16, 1)], 1)
    assert_close(actual, expected)


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear"])
def test_drafts_that_are_rolled_back_leave_no_trace(name):
    model, ids = tiny_model(name), tokens(1, 18)
    if getattr(model, "_is_stateful", False):
        pytest.skip("this version of Transformers cannot roll a recurrent state back")
    options = {"max_new_tokens": 12, "do_sample": False}
    expected = model.generate(ids, **options)
    enable(model)
    assert torch.equal(model.generate(ids, assistant_model=tiny_model("llama"), **options), expected)


@pytest.mark.parametrize("length", [1, 5])
def test_the_delta_rule_leaves_its_initial_state_alone(length):
    q, k, v = torch.randn(3, 1, length, 2, 16, device=DEVICE)
    gate, state = torch.rand(1, length, 2, device=DEVICE), torch.randn(1, 2, 16, 16, device=DEVICE)
    before = state.clone()
    _, final = functions.delta_rule(q, k, v, -gate, gate, state, True, True)
    assert torch.equal(state, before)
    assert not torch.equal(final, before)


@settings(max_examples=40)
@given(
    rows=st.lists(st.text("xxx.", min_size=21, max_size=21), min_size=1, max_size=3),
    window=st.integers(2, 9),
    cut=st.integers(1, 20),
)
def test_any_padding_in_any_two_pieces(rows, window, cut):
    model, mask = tiny_model("gemma2", sliding_window=window), padding_mask(*rows)
    ids, real = tokens(*mask.shape), mask.bool()
    expected = model(ids, attention_mask=mask).logits

    enable(model)
    first = model(ids[:, :cut], attention_mask=mask[:, :cut])
    second = model(ids[:, cut:], attention_mask=mask, **on(first[CACHE]))
    assert_close(torch.cat([first.logits, second.logits], 1)[real], expected[real])


@pytest.mark.parametrize("name", MODELS)
def test_a_packed_batch_matches_its_sequences_alone(name):
    model, sequences = tiny_model(name), [tokens(1, length) for length in (7, 1, 70, 2)]
    expected = torch.cat([model(ids).logits for ids in sequences], 1)
    collate = DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    batch = collate([{"input_ids": ids[0].tolist()} for ids in sequences])
    batch = {key: value.to(DEVICE) if torch.is_tensor(value) else value for key, value in batch.items()}
    enable(model)
    assert_close(model(**batch, use_cache=False).logits, expected)


def test_beam_search_reorders_the_states():
    model, ids = tiny_model("qwen3_5_text"), tokens(2, 9)
    expected = generate(model, ids, num_beams=3)
    enable(model)
    assert_same_generation(generate(model, ids, num_beams=3), expected)


def test_a_convolution_keeps_any_activation():
    model, ids = tiny_model("qwen3_5_text", hidden_act="gelu"), tokens(1, 9)
    expected = generate(model, ids)
    enable(model)
    assert_same_generation(generate(model, ids), expected)


@pytest.mark.parametrize("name", ["qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize("autocast", [False, True])
def test_bf16_is_as_close_to_fp32_as_stock_bf16_is(name, autocast):
    model, ids = tiny_model(name, initializer_range=0.05).bfloat16().float(), tokens(2, 40)
    exact = model(ids).logits
    model = model if autocast else model.bfloat16()
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        stock = model(ids).logits
        enable(model)
        actual = model(ids).logits
    assert_close(actual, exact, 1.5 * (stock - exact).norm() / exact.norm())


@pytest.mark.parametrize("padding", PADDINGS)
def test_an_encoder_with_a_two_sided_window(padding):
    special = {"cls_token_id": 1, "sep_token_id": 1}
    model = tiny_model("modernbert", AutoModel, hidden_size=128, local_attention=6, **special)
    mask = padding_mask(*PADDINGS[padding])
    ids, real = tokens(*mask.shape), mask.bool()
    expected = model(ids, attention_mask=mask).last_hidden_state
    enable(model)
    assert_close(model(ids, attention_mask=mask).last_hidden_state[real], expected[real])


def test_cross_attention_on_a_padded_source():
    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 1, "decoder_attention_heads": 1}
    config = AutoConfig.for_model("bart", vocab_size=96, d_model=64, init_std=0.2, **sizes)
    model = AutoModelForSeq2SeqLM.from_config(config).to(DEVICE).eval()
    mask = padding_mask("xxxxx..", "xx.xxxx")
    inputs = {"input_ids": tokens(2, 7), "attention_mask": mask, "decoder_input_ids": tokens(2, 11)}
    expected = model(**inputs).logits
    enable(model)
    assert_close(model(**inputs).logits, expected)


def test_qwen_with_its_vision_tower():
    model, ids = tiny_qwen_with_vision(), tokens(1, 9)
    ids[0, 2:6] = 1
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 1).int(),
        "pixel_values": torch.randn(16, 12, device=DEVICE),
        "image_grid_thw": torch.tensor([[1, 4, 4]], device=DEVICE),
    }
    expected, second_alone = model(**inputs).logits, model(ids[:, 7:]).logits
    assert "model.visual.blocks.0.attn" in enable(model)
    assert_close(model(**inputs).logits, expected)

    try:
        packed = model(**inputs, use_cache=False, cu_seq_lens_q=ints([0, 7, 9]), cu_seq_lens_k=ints([0, 7, 9])).logits
    except NotImplementedError as error:  # in versions that hand the text's boundaries to the tower too
        assert "packed batch in Qwen3_5VisionAttention" in str(error)
    else:
        assert_close(packed, torch.cat([expected[:, :7], second_alone], 1))


@pytest.mark.gpu
@pytest.mark.parametrize("padding", PADDINGS)
def test_no_layer_waits_for_the_device(padding):
    model, mask = tiny_model("qwen3_5_text"), padding_mask(*PADDINGS[padding])
    ids = tokens(*mask.shape)
    enable(model)
    model(ids, attention_mask=mask)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))
        layer.register_forward_hook(lambda *_: torch.cuda.set_sync_debug_mode("default"), always_call=True)
    model(ids, attention_mask=mask)
