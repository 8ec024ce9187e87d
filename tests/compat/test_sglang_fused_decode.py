"""kda_fused_decode."""

import inspect

import pytest
import torch

import plait
from plait import reference
from plait.compat.sglang import kda_fused_decode, kda_fused_decode_covered
from tests.compat.cases import changed, check_against, composable, inputs, phrase_id, raises
from tests.composition import Composes
from tests.delta.cases import SMALL, Heads, pool
from tests.support import ints, randn

K3 = Heads(3, 3, 128, 128)


def step(rule="kda bounded", heads=SMALL, slots=(3, -1, 0), history=3):
    (q, k, v, a, b), options = inputs(rule, len(slots), heads=heads)
    A_log, dt_bias, lower_bound = options["gate"]
    # As in the model, all four are columns of one projection.
    parts = [torch.cat([x.flatten(1) for x in (q, k, v)], 1), a.flatten(1), randn(*v.shape).flatten(1), b]
    mixed_qkv, a, onorm_g, b = torch.cat(parts, 1).split([x.shape[1] for x in parts], 1)
    w_q_t, w_k_t, w_v_t = (randn(4, x[0].numel(), dtype=torch.float32) for x in (q, k, v))
    return {
        "mixed_qkv": mixed_qkv,
        "a": a,
        "b": b,
        "conv_states": randn(4, history, mixed_qkv.shape[1]),
        "w_q_t": w_q_t,
        "w_k_t": w_k_t,
        "w_v_t": w_v_t,
        "conv_bias": randn(mixed_qkv.shape[1], dtype=torch.float32),
        "A_log": A_log,
        "dt_bias": dt_bias.flatten(),
        "onorm_g": onorm_g,
        "onorm_weight": randn(heads.value_dim, dtype=torch.float32),
        "ssm_states": pool(4, heads),
        "cache_indices": ints(slots),
        "scale": 0.3,
        "onorm_eps": 0.05,  # large enough that the scale shows through the norm
        "lower_bound": lower_bound,
    }


def three_steps(mixed_qkv, a, b, conv_states, ssm_states, cache_indices, onorm_g, **rest):
    weights, (_, heads, _, key_dim) = [rest[name] for name in ("w_q_t", "w_k_t", "w_v_t")], ssm_states.shape
    history = conv_states[:, :3].mT
    mixed = reference.causal_conv(mixed_qkv, torch.cat(weights, 1).T, rest["conv_bias"], history, slots=cache_indices)
    q, k, v = mixed.split([x.shape[1] for x in weights], 1)
    o = reference.delta_decode(
        *(x.unflatten(1, (-1, key_dim)) for x in (q, k)),
        *(x.unflatten(1, (heads, -1)) for x in (v, a)),
        b,
        ssm_states,
        slots=cache_indices,
        gate=plait.Gate(rest["A_log"], rest["dt_bias"], rest["lower_bound"]),
        beta_gate="sigmoid",
        scale=rest["scale"],
    )
    z = onorm_g.unflatten(1, (heads, -1))
    return reference.gated_norm(o, z, rest["onorm_weight"], eps=rest["onorm_eps"], activation="sigmoid")[None]


def covered(case):
    return kda_fused_decode_covered(*(case[name] for name in inspect.signature(kda_fused_decode_covered).parameters))


@pytest.mark.parametrize(
    ("rule", "heads", "history"), [("kda bounded", K3, 3), ("kda bounded", SMALL, 3), ("kda softplus", SMALL, 5)]
)
def test_equals_the_three_steps(backend, rule, heads, history):
    case = step(rule, heads, history=history)
    assert covered(case) is True
    assert check_against(three_steps, kda_fused_decode, case).dtype == torch.bfloat16


def test_stands_in_for_upstreams_module():
    assert kda_fused_decode.covered is kda_fused_decode_covered
    assert kda_fused_decode.kda_fused_decode is kda_fused_decode


@pytest.mark.parametrize(
    ("phrase", "changes"),
    [
        ("ssm_states must be a float tensor of 4 axes", {"ssm_states": lambda x: x[0]}),
        ("mixed_qkv must be a float tensor of 2 axes", {"mixed_qkv": lambda x: x.double()}),
        ("mixed_qkv has 127 columns", {"mixed_qkv": lambda x: x[:, 1:]}),
        ("mixed_qkv has 80 columns", {"mixed_qkv": lambda x: x[:, :80]}),
        ("a must be a float tensor of shape [B, HV * K]", {"a": lambda x: x[:, :2]}),
        ("b must be a float tensor of shape [B, HV]", {"b": lambda x: x[:2]}),
        ("conv_states must be a float tensor of shape", {"conv_states": lambda x: x.mT}),
        ("cache_indices must be an integer tensor", {"cache_indices": lambda x: x.float()}),
        ("onorm_g must be a float tensor of shape [B, HV * V] = [3, 80], got NoneType", {"onorm_g": None}),
    ],
    ids=phrase_id,
)
def test_what_is_not_covered_is_refused(phrase, changes):
    case = changed(step(), changes)
    assert covered(case) is False
    raises(ValueError, phrase, kda_fused_decode, case)


@pytest.mark.parametrize(
    ("phrase", "changes"),
    [
        ("w_k_t has shape [24, 4]", {"w_k_t": lambda x: x.T}),
        ("conv is ((w_q_t.T, w_k_t.T, w_v_t.T), conv_states.mT, conv_bias)", {"conv_states": lambda x: x[:, :2]}),
        ("norm is (onorm_g, onorm_weight, onorm_eps)", {"onorm_weight": lambda x: x.repeat(2)}),
    ],
    ids=phrase_id,
)
def test_bad_parameters(phrase, changes):
    raises(ValueError, phrase, kda_fused_decode, changed(step(), changes))


def test_the_question_traces_too():
    def layer(**case):
        tensors = [case[name] for name in ("mixed_qkv", "a", "b", "conv_states", "ssm_states", "cache_indices")]
        return (
            kda_fused_decode.kda_fused_decode(**case) if kda_fused_decode.covered(*tensors, case["onorm_g"]) else None
        )

    check_against(three_steps, torch.compile(layer, fullgraph=True, backend="aot_eager"), step())


class TestComposes(Composes):
    @pytest.fixture
    def case(self):
        arguments = {name: x.contiguous() if torch.is_tensor(x) else x for name, x in step().items()}
        return composable(kda_fused_decode, arguments, step(slots=(0, 1, 2)))
