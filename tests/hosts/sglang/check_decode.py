import pytest
import torch
from sglang.kernels.ops.attention import kda_fused_decode
from sglang.kernels.ops.attention.fla.fused_norm_gate import rms_norm_gated

from tests.hosts.sglang.comparing import assert_same, in_graph, on_plait, on_sglang
from tests.hosts.sglang.host import DTYPE
from tests.hosts.sglang.layers import Layer

OPS = "causal_conv", "delta_decode"
SLOTS = [4, 1, -1]


@pytest.mark.parametrize("model", ["qwen", "kimi", "k3"])
def test_a_padded_decode(model):
    ours, theirs = Layer(model), Layer(model)
    out, expected = on_plait(in_graph(ours.decode(SLOTS), ours.slots), *OPS), on_sglang(theirs.decode(SLOTS))
    assert_same({"out": out[:, :2], **ours.pools()}, {"out": expected[:, :2], **theirs.pools()})
    assert not out[:, 2].any()


@pytest.mark.parametrize("model", ["qwen", "kimi"])
def test_plait_and_sglang_read_each_others_rings(model):
    """They take turns on one ring, through a full ring's flush and a forced one."""
    mixed, theirs = Layer(model, ring=16), Layer(model, ring=16)
    steps = [([13, 0, 0], [0, 0, 0]), ([14, 1, 0], [0, 0, 0]), ([15, 2, 0], [0, 1, 0]), ([0, 0, 0], [0, 0, 0])]
    for turn, (cursors, flush) in enumerate(steps):
        step = mixed.decode(SLOTS, cursors, flush)
        out = on_sglang(step) if turn % 2 else on_plait(in_graph(step, mixed.slots), *OPS)
        expected = on_sglang(theirs.decode(SLOTS, cursors, flush))
        assert_same({"out": out[:, :2], **mixed.pools()}, {"out": expected[:, :2], **theirs.pools()})


def test_k3s_fused_decode(monkeypatch):
    """SGLang's fused kernel is CUDA, so its three Triton kernels stand for it."""
    if torch.bfloat16 != DTYPE:
        monkeypatch.setattr(kda_fused_decode, "covered", lambda *tensors: True)
    ours, theirs = Layer("k3"), Layer("k3")
    step, unfused = ours.decode(SLOTS), theirs.decode(SLOTS)
    gate, weight = ours.fuse_decode(len(SLOTS))
    out = on_plait(in_graph(step, ours.slots), "delta_decode")
    gate = gate.unflatten(1, (-1, 128))
    expected = on_sglang(lambda: rms_norm_gated(unfused(), gate, weight, None, "sigmoid", eps=1e-5))
    assert ours.layer._k3_onorm_consumed
    assert_same({"out": out[:, :2], **ours.pools()}, {"out": expected[:, :2], **theirs.pools()})
