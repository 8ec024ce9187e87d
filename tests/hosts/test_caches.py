"""Static caches, and the room that a dynamic one is given."""

import copy

import pytest
import torch
from transformers import DynamicCache, StaticCache

import plait
from plait.hosts.transformers import enable, room
from tests.hosts.models import (
    CACHE,
    MODELS,
    PADDINGS,
    assert_same_generation,
    generate,
    on,
    padding_mask,
    tiny_model,
    tokens,
)
from tests.hosts.watching import NoReadBack, record_calls
from tests.support import DEVICE, assert_close

STATIC = [(name, "left") for name in MODELS]
STATIC += [(name, kind) for name in ("qwen3_5_text", "kimi_linear", "gemma2") for kind in ("none", "right", "holes")]


def logits_in_pieces(model, ids, sizes, cache, mask=None):
    logits, end = [], 0
    for piece in ids.split(sizes, 1):
        end += piece.shape[1]
        logits.append(model(piece, attention_mask=None if mask is None else mask[:, :end], **on(cache)).logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize(("name", "padding"), STATIC)
def test_generate_on_a_static_cache_is_stock(name, padding):
    model, mask = tiny_model(name), padding_mask(*PADDINGS[padding])
    ids = tokens(*mask.shape)
    expected = generate(model, ids, attention_mask=mask)
    enable(model)
    assert_same_generation(generate(model, ids, attention_mask=mask, cache_implementation="static"), expected)


def test_the_kernels_read_a_static_cache_where_it_lies(monkeypatch):
    model, mask = tiny_model("llama", num_key_value_heads=2), padding_mask(*PADDINGS["holes"])
    ids = tokens(*mask.shape)
    expected = generate(model, ids, attention_mask=mask)
    enable(model)
    calls = record_calls(monkeypatch)
    with plait.use_backend("triton"):
        actual = generate(model, ids, attention_mask=mask, cache_implementation="static")
    assert_same_generation(actual, expected)
    steps = {call.k.data_ptr() for call in calls if call.q.shape[1] == 1}
    assert steps == {layer.keys.data_ptr() for layer in actual[CACHE].layers}


@pytest.mark.parametrize("name", ["qwen3_5_text", "gemma2"])
@pytest.mark.parametrize("padding", [None, "left", "holes"])
def test_a_static_cache_takes_any_pieces_and_can_be_reset(name, padding):
    """Gemma's window of 5 is short of full, fills in mid-piece, and then slides. Stock Qwen masks no lone token."""
    model, mask = tiny_model(name), padding_mask(*PADDINGS[padding or "none"])
    ids, real = tokens(*mask.shape), mask.bool()
    expected = model(ids, attention_mask=mask).logits
    enable(model)
    cache = StaticCache(model.config, 32)
    for sizes in ([2, 1, 5, 9, 1, 1] if name == "gemma2" else [9, 1, 6, 2, 1], [18, 1]):
        actual = logits_in_pieces(model, ids, sizes, cache, mask if padding else None)
        assert_close(actual[real], expected[real])
        cache.reset()


@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "kimi_linear"])
@pytest.mark.parametrize("masked", [False, True])
def test_a_step_on_a_static_cache_reads_nothing_back(name, masked):
    dense = {"mlp_layer_types": ["dense"] * 3} if name == "kimi_linear" else {}  # eager experts read their routes
    model, mask = tiny_model(name, **dense), padding_mask(*PADDINGS["holes"]) if masked else None
    ids, cache = tokens(2, 19), StaticCache(model.config, 32)
    enable(model)
    logits_in_pieces(model, ids[:, :18], [17, 1], cache, mask)
    with NoReadBack():
        model(ids[:, 18:], attention_mask=mask, **on(cache))


@pytest.mark.parametrize("name", ["llama", "gemma2"])
@pytest.mark.parametrize("enabled", [False, True])
def test_steps_on_a_dynamic_cache_repeat_their_shapes(name, enabled, monkeypatch):
    monkeypatch.setattr(room, "_ROWS", 8)
    model, ids = tiny_model(name, **{"sliding_window": 13} if name == "gemma2" else {}), tokens(2, 15)
    expected = model(ids).logits
    enable(model) if enabled else model.set_attn_implementation("plait")
    calls, cache = record_calls(monkeypatch), DynamicCache(config=model.config)
    assert_close(logits_in_pieces(model, ids, [3] + [1] * 12, cache), expected)
    if DEVICE == "cpu":  # on a GPU most of these take their shortcut
        sliding = [13] * 3 if name == "gemma2" else [16] * 3
        assert [call.k.shape[1] for call in calls[::2]] == [3] + [8] * 5 + [16] * 4 + sliding
        assert len({call.k.data_ptr() for call in calls[2:12]}) == 2
    assert not any("update" in vars(layer) for layer in cache.layers)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_branches_of_a_dynamic_cache_keep_their_own_keys(duplicate):
    model, ids, other = tiny_model("llama"), tokens(1, 8), tokens(1, 8)
    other[:, :5] = ids[:, :5]
    expected = [model(branch).logits[:, 5:] for branch in (ids, other)]
    enable(model)
    cache, twin = DynamicCache(config=model.config), DynamicCache(config=model.config)
    logits_in_pieces(model, ids[:, :5], [4, 1], cache)
    twin.layers = [duplicate(layer) for layer in cache.layers]
    for place in range(5, 8):
        for branch, own, logits in zip((ids, other), (cache, twin), expected, strict=True):
            assert_close(model(branch[:, place, None], **on(own)).logits[:, 0], logits[:, place - 5])


def test_keys_that_were_cropped_off_stay_as_they_were():
    model, ids = tiny_model("llama"), tokens(1, 8)
    expected = model(ids).logits[:, 5:]
    enable(model)
    cache = DynamicCache(config=model.config)
    with torch.inference_mode():
        logits_in_pieces(model, ids[:, :5], [4, 1], cache)
    model(tokens(1, 2), **on(cache))
    held = cache.layers[0].keys
    before = held.clone()
    cache.crop(-2)
    assert_close(logits_in_pieces(model, ids[:, 5:], 1, cache), expected)
    assert torch.equal(held, before)


def test_a_cache_of_another_batch_is_refused():
    model = tiny_model("qwen3_5_text")
    enable(model)
    cache = model(tokens(2, 5))[CACHE]
    with pytest.raises(ValueError, match="the cache holds a batch of 2, not 1"):
        model(tokens(1, 1), **on(cache))
