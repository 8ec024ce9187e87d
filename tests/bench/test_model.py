from dataclasses import replace

import pytest

import plait
from plait.bench import WrongResult, cases
from plait.bench.model.attention import AttentionLayerCase
from plait.bench.model.passes import Part
from plait.core.op import record_choices
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("torch_backend")


def ops_of(whole):
    work = whole.build(device=DEVICE)
    with record_choices() as choices:
        work.run()
    return [choice.op for choice in choices]


def test_a_prefill_runs_every_kernel_of_every_layer_in_order(small_passes):
    assert ops_of(small_passes[0]) == ["causal_conv", "delta_prefill", "gated_norm"] * 3 + ["append_kv", "attention"]


def test_a_decode_reads_a_residual_around_each_mixer(small_passes):
    linear, softmax = (
        ["attn_residual", *ops, "attn_residual"] for ops in (["delta_decode"], ["append_kv", "attention"])
    )
    assert ops_of(small_passes[3]) == linear * 3 + softmax + linear * 2 + softmax + ["attn_residual"]


@pytest.mark.parametrize("function", ["causal_conv", "gated_norm", "attention"])
def test_a_pass_with_one_wrong_kernel_is_refused(small_passes, monkeypatch, function):
    right, expected = getattr(plait, function), small_passes[0].build(device=DEVICE)
    assert expected.check() < 1e-2
    monkeypatch.setattr(plait, function, lambda *tensors, **options: right(*tensors, **options) + 0.1)
    with pytest.raises(WrongResult):
        small_passes[0].build(device=DEVICE).check()


@pytest.mark.parametrize("index", [1, 3])
def test_a_decode_stores_its_keys_in_the_cache_that_it_reads(small_passes, monkeypatch, index):
    (part,), right = small_passes[index].parts()[1], plait.append_kv
    assert isinstance(part.case, AttentionLayerCase)
    monkeypatch.setattr(plait, "append_kv", lambda k, v, *rest: right(k, v + 8, *rest))
    with pytest.raises(WrongResult):
        part.build(device=DEVICE).check()


def test_the_peers_get_their_fastest_way_for_each_kind_of_layer(small_passes, monkeypatch):
    times = {("GDN", "sglang"): 3, ("GDN ring", "sglang"): 4, ("attention", "sglang"): 2, ("attention", "cudnn"): 1}
    build = Part.build
    monkeypatch.setattr(Part, "build", lambda part, peer, device: replace(build(part, "plait", device), mode=peer))
    monkeypatch.setattr(
        "plait.bench.timing.time_graph", lambda run: times[run.__self__.case.name.split(", ")[1], run.__self__.mode]
    )
    work = small_passes[1].build("sglang", DEVICE)
    assert (work.linear.case.name, work.attention.mode) == ("GDN decode, GDN", "cudnn")
    assert work.mode == "GDN on sglang, attention on cudnn"


def test_the_models_have_their_layers_and_plait_decodes_with_a_ring():
    counts = {whole.name: [ways[0].count for ways in whole.parts()] for whole in cases("model") if whole.decodes}
    assert counts == {
        "Qwen3.5-35B-A3B decode": [30, 10],
        "Kimi Linear decode": [20, 7],
        "Kimi K3 TP8 decode": [69, 24, 1],
    }
    assert {(whole.batch, whole.keys) for whole in cases("model")} == {(1, 8192), (64, 4096)}
    assert {whole.parts()[0][0].case.bare.ring for whole in cases("model") if whole.decodes} == {16}
