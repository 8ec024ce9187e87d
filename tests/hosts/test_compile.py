"""A model on plait compiles into one graph."""

import pytest
import torch
from transformers import CompileConfig, DynamicCache, StaticCache

from plait.core.op import record_choices
from plait.hosts.transformers import enable
from tests.hosts.models import PADDINGS, assert_same_generation, generate, on, padding_mask, tiny_model, tokens
from tests.support import assert_close, ints

SHORT = {
    "qwen3_5_text": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "llama": {"num_hidden_layers": 1},
    "gemma2": {},
}


@pytest.fixture(autouse=True)
def no_earlier_graphs():
    torch.compiler.reset()


def whole(model):
    return torch.compile(model, backend="eager", fullgraph=True)


@pytest.mark.parametrize(("name", "backend_name"), [("qwen3_5_text", "aot_eager"), ("llama", "eager")])
def test_generate_compiles_one_graph_for_all_its_steps(name, backend_name):
    model, mask = tiny_model(name, **SHORT[name]), padding_mask(*PADDINGS["left"])
    ids, graphs = tokens(*mask.shape), []
    expected = generate(model, ids, 5, attention_mask=mask)

    def count(graph, inputs, **_):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(backend_name)(graph, inputs)

    config = CompileConfig(fullgraph=True, backend=count, mode=None)
    config._compile_all_devices = True
    enable(model)
    with record_choices() as choices:
        actual = generate(model, ids, 5, attention_mask=mask, cache_implementation="static", compile_config=config)
    assert_same_generation(actual, expected)
    assert len(graphs) == 1
    assert [choice.op for choice in choices].count("attention") == 5


@pytest.mark.parametrize(
    ("name", "padding", "static"),
    [("qwen3_5_text", "holes", False), ("gemma2", "left", True), ("llama", None, True)],
)
def test_a_prefill_and_its_steps(name, padding, static):
    model, mask = tiny_model(name, **SHORT[name]), padding_mask(*PADDINGS[padding or "none"])
    ids, real = tokens(*mask.shape), mask.bool()
    expected = model(ids, attention_mask=mask).logits
    enable(model)
    compiled, logits = whole(model), []
    cache = StaticCache(model.config, 32) if static else DynamicCache(config=model.config)
    with record_choices() as choices:
        for start, end in ((0, 17), (17, 18), (18, 19)):
            so_far = mask[:, :end] if padding else None
            logits.append(compiled(ids[:, start:end], attention_mask=so_far, **on(cache)).logits)
    assert_close(torch.cat(logits, 1)[real], expected[real])
    assert len(choices) >= 3 * model.config.num_hidden_layers


def test_packed_sequences_need_their_boundaries_here_too():
    model, ids, positions = tiny_model("llama", **SHORT["llama"]), tokens(1, 5), ints([[0, 1, 2, 0, 1]], torch.int64)
    expected = torch.cat([model(piece).logits for piece in ids.split(3, 1)], 1)
    enable(model)
    compiled, inputs = whole(model), {"input_ids": ids, "use_cache": False}
    boundaries = dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), ints([0, 3, 5]))
    assert_close(compiled(position_ids=positions, **inputs, **boundaries).logits, expected)
    with pytest.raises(NotImplementedError, match="position_ids that restart"):
        compiled(position_ids=positions, **inputs)
    assert_close(compiled(position_ids=ints([range(5)], torch.int64), **inputs).logits[:, :3], expected[:, :3])
