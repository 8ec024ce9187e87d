import importlib.util
from itertools import count

import pytest

from plait.bench.model import generation
from plait.bench.model.generation import QWEN3_5_4B, Sizes, WrongLogits, build_model, measure
from plait.core.op import record_choices
from plait.hosts.transformers import mixer
from tests.support import DEVICE

TINY = Sizes(64, 64, 512, 4, 2, 1, 64, 1, 2, 64, 64)
SHORT = {"sizes": TINY, "prompt_tokens": 20, "new_tokens": 2, "repeats": 1}


def test_the_default_sizes_make_four_billion_weights():
    model = build_model(QWEN3_5_4B, "meta")
    assert round(model.num_parameters() / 1e9, 1) == 4.2
    assert model.config.layer_types.count("linear_attention") == 24


@pytest.mark.parametrize("contender", ["stock", "plait"])
def test_the_figures_are_the_times_at_which_tokens_arrive(contender, monkeypatch):
    ticks = count(step=0.25)
    monkeypatch.setattr(generation, "time", type("Clock", (), {"perf_counter": lambda: next(ticks)}))
    with record_choices() as choices:
        result = measure(contender, DEVICE, **SHORT)
    assert (result.first_token_ms, result.tokens_per_s) == (500, 4)  # one tick goes to the prompt
    assert bool(choices) == (result.error > 0) == (contender == "plait")
    assert result.error < 0.03
    if importlib.util.find_spec("fla") is None:
        assert not result.stock_uses_fla


def test_a_wrong_decode_step_is_not_timed(monkeypatch):
    decode = mixer.delta_decode
    monkeypatch.setattr(mixer, "delta_decode", lambda *tensors, **options: -decode(*tensors, **options))
    with pytest.raises(WrongLogits, match="plait's logits differ"):
        measure("plait", DEVICE, **SHORT)


def test_an_unknown_contender_is_named():
    with pytest.raises(ValueError, match="stock, plait, not 'fla'"):
        measure("fla", DEVICE, **SHORT)
