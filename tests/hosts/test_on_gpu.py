"""Qwen3.5-4B's heads in bf16, as the Hopper kernels get them. The tests share their compiled kernels."""

import pytest
import torch
from torch._dynamo.utils import counters
from transformers import CompileConfig, StaticCache

from plait.bench.model.generation import Sizes, build_model, first_logits
from plait.core.op import record_choices
from plait.hosts.transformers import enable
from tests.composition import waiting_forbidden
from tests.hosts.models import CACHE, generate, on, tokens
from tests.hosts.watching import record_calls
from tests.support import DEVICE, ON_HOPPER, assert_close

pytestmark = pytest.mark.gpu

SIZES = Sizes(hidden_size=512, intermediate_size=512, vocab_size=8192, num_hidden_layers=4)
PROMPT, ROOM, TOLERANCE = 300, 320, 3e-2  # the stock model rounds to bf16 too
HAS_HOPPER_KERNEL = {"attention", "delta_prefill", "delta_decode"}


@pytest.fixture
def model():
    return build_model(SIZES, DEVICE)


def assert_on_best_kernels(choices):
    backends = {(choice.op, choice.backend) for choice in choices if choice.op in HAS_HOPPER_KERNEL}
    assert backends == {(op, "hopper" if ON_HOPPER else "triton") for op in HAS_HOPPER_KERNEL}


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static", "disable_compile": True}])
def test_generate_gives_the_stock_logits(model, options):
    prompt = tokens(1, PROMPT)
    expected, script = first_logits(model, prompt)
    enable(model)
    with record_choices() as choices:
        assert_close(first_logits(model, prompt, script, **options)[0], expected, TOLERANCE)
    assert_on_best_kernels(choices)


def test_every_eager_step_takes_its_shortcuts(model, monkeypatch):
    enable(model)
    cache = generate(model, tokens(1, PROMPT), 6)[CACHE]
    calls = record_calls(monkeypatch)
    with record_choices() as choices:
        for _ in range(5):
            model(tokens(1, 1), **on(cache))
    assert (len(choices), len(calls)) == (5 * SIZES.num_hidden_layers, 0)


def test_a_padded_step_is_captured_and_replayed(model):
    ids, mask = tokens(2, PROMPT + 6), torch.ones(2, ROOM, dtype=torch.long, device=DEVICE)
    mask[1, :40] = 0
    expected = model(ids, attention_mask=mask[:, : PROMPT + 6]).logits[:, PROMPT:]
    enable(model)
    cache, token = StaticCache(model.config, ROOM), ids[:, PROMPT, None].clone()
    model(ids[:, :PROMPT], attention_mask=mask[:, :PROMPT], **on(cache))

    def step():
        return model(token, attention_mask=mask, **on(cache)).logits

    logits = [step()]
    token.copy_(ids[:, PROMPT + 1, None])
    with waiting_forbidden():
        logits.append(step())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    for place in range(PROMPT + 2, PROMPT + 6):
        token.copy_(ids[:, place, None])
        graph.replay()
        logits.append(result.clone())
    assert_close(torch.cat(logits, 1), expected, TOLERANCE)


def test_generate_replays_one_graph(model):
    prompt = tokens(1, PROMPT)
    expected, script = first_logits(model, prompt)
    enable(model)
    torch.compiler.reset()
    counters.clear()
    options = {"cache_implementation": "static", "compile_config": CompileConfig(fullgraph=True)}
    with record_choices() as choices:
        assert_close(first_logits(model, prompt, script, **options)[0], expected, TOLERANCE)
    assert_on_best_kernels(choices)
    assert (counters["stats"]["unique_graphs"], counters["inductor"]["cudagraph_skips"]) == (1, 0)
