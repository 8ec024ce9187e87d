"""The recurrent functions' beta and decay for each value channel."""

import pytest
import torch

from plait import reference
from plait.compat import fla, sglang
from tests.compat.cases import TOLERANCE, inputs
from tests.delta.cases import Heads, pool, uniform
from tests.support import assert_close, boundaries

HEADS = Heads(2, 4, 24, 3)
NORMALIZED = {"use_qk_l2norm_in_kernel": True, "output_final_state": True}


def by_channel(q, k, v, g, beta, state, gv=None, **options):
    """The reference on each value channel alone, with that channel's beta and decay."""
    outs = []
    for c in range(v.shape[3]):
        decay = g if gv is None else g + gv[..., c].view(*g.shape[:3], *[1] * (g.dim() - 3))
        outs.append(
            reference.delta_prefill(q, k, v[..., c, None], decay, beta[..., c], state[:, :, c, None], **options)
        )
    return torch.cat(outs, 3)


@pytest.mark.parametrize("rule", ["gdn softplus", "kda bounded"])
def test_fla_beta_with_raw_gates(rule):
    ((q, k, v, g, _), options), state = inputs(rule, 1, 70, heads=HEADS), pool(3, HEADS)
    beta, cu_seqlens, (A_log, dt_bias, bound) = torch.randn_like(v), boundaries([66, 0, 4]), options["gate"]
    function = fla.fused_recurrent_kda if bound else fla.fused_recurrent_gated_delta_rule
    flags = {"use_gate_in_kernel": True, "use_beta_sigmoid_in_kernel": True, "lower_bound": bound} | NORMALIZED
    o, final = function(
        q, k, v, g, beta=beta, A_log=A_log, dt_bias=dt_bias, initial_state=state.mT, cu_seqlens=cu_seqlens, **flags
    )
    assert_close(o, by_channel(q, k, v, g, beta, state, cu_seqlens=cu_seqlens, **options))
    assert_close(final, state.mT, TOLERANCE)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("has_gk", [False, True])
def test_gv_adds_to_the_other_decays(tokens, has_gk):
    ((q, k, v, g, beta), options), state = inputs("gdn softplus", 2, tokens, heads=HEADS), pool(2, HEADS)
    A_log, dt_bias, beta = options["gate"].A_log, options["gate"].dt_bias + 4, uniform(*beta.shape)
    gv, gk = -uniform(*v.shape), -uniform(*g.shape, HEADS.key_dim) if has_gk else None
    raw = {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias} | NORMALIZED
    o, final = fla.fused_recurrent_gated_delta_rule(q, k, v, g, gk, gv, beta, initial_state=state.mT, **raw)
    g = -A_log.exp() * (g + dt_bias).exp().log1p()
    g = g[..., None] + gk if has_gk else g
    assert_close(o, by_channel(q, k, v, g, beta[..., None].expand(v.shape), state, gv))
    assert_close(final, state.mT, TOLERANCE)


def test_gv_alone():
    ((q, k, v, g, _), _), state = inputs("gdn", 2, 5, heads=HEADS), 0 * pool(2, HEADS)
    gv = -uniform(*v.shape)
    o, _ = fla.fused_recurrent_gated_delta_rule(q, k, v, gv=gv, **NORMALIZED)
    assert_close(o, by_channel(q, k, v, 0 * g, torch.ones_like(v), state, gv))


def test_sglang_gdn_without_a_state():
    (q, k, v, g, _), _ = inputs("gdn", 2, 5, heads=HEADS)
    beta = uniform(*v.shape)
    o, final = sglang.fused_recurrent_gated_delta_rule(q, k, v, g, beta, 0.3, use_qk_l2norm_in_kernel=True)
    assert final is None
    assert_close(o, by_channel(q, k, v, g, beta, 0 * pool(2, HEADS), scale=0.3))


def test_sglang_kda_in_place(backend):
    heads = Heads(1, 2, 24, 3)
    ((q, k, v, g, _), _), state = inputs("kda", 1, 5, heads=heads), pool(1, heads)
    beta, expected = uniform(*v.shape), state.clone()
    o, final = sglang.fused_recurrent_kda(q, k, v, g, beta, initial_state=state)
    assert final is state
    assert_close(o, by_channel(q, k, v, g, beta, expected))
    assert_close(state, expected, TOLERANCE)
