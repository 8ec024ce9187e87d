import pytest
import torch
from sglang.kernels.ops.attention.fla import fused_norm_gate, layernorm_gated

from tests.hosts.sglang.comparing import assert_same, in_graph, on_plait, on_sglang
from tests.hosts.sglang.host import DTYPE
from tests.support import DEVICE, randn


def gate_of(tokens, heads):
    """Some columns of a projection."""
    return randn(tokens, 3 * heads, 128, dtype=DTYPE)[:, heads : 2 * heads]


def with_random_weight(norm):
    norm.weight.copy_(randn(128))
    return norm


@pytest.mark.parametrize("by_head", [False, True])
def test_qwens_norm(by_head):
    norm = with_random_weight(layernorm_gated.RMSNorm(128, eps=0.5, device=DEVICE, dtype=DTYPE))
    x, z = randn(6, 128, dtype=DTYPE), gate_of(3, 2) if by_head else randn(6, 128, dtype=DTYPE)
    assert_same({"out": on_plait(in_graph(lambda: norm(x, z)), "gated_norm")}, {"out": on_sglang(lambda: norm(x, z))})


@pytest.mark.parametrize("activation", ["swish", "sigmoid"])
def test_kimis_norm_works_in_place(activation):
    norm = with_random_weight(fused_norm_gate.FusedRMSNormGated(128, True, 0.5, activation, DEVICE, DTYPE))
    x, gate = randn(1, 3, 2, 128, dtype=DTYPE), gate_of(3, 2)
    ours, theirs = x.clone(), x.clone()
    out, expected = on_plait(lambda: norm(ours, gate), "gated_norm"), on_sglang(lambda: norm(theirs, gate))
    assert_same({"out": out, "x": ours}, {"out": expected, "x": theirs})


def test_a_norm_with_a_residual_is_left_to_sglang():
    norm = with_random_weight(fused_norm_gate.FusedRMSNormGated(128, device=DEVICE, dtype=DTYPE))
    x, gate, residual = randn(3, 4, 128, dtype=DTYPE)
    out = on_plait(lambda: norm(x.clone(), gate, residual))
    assert torch.equal(out, on_sglang(lambda: norm(x.clone(), gate, residual)))
