"""The reference itself, against Transformers' own PyTorch code."""

import inspect

import pytest
import torch

import plait
from plait import reference
from tests.delta import cases
from tests.support import assert_close


@pytest.mark.parametrize(
    "name", [name for name in plait.__all__ if name.startswith(("delta", "replay", "causal", "gated"))]
)
def test_signature_is_the_native_one_less_its_outputs(name):
    outputs = ("out", "drafts") if name == "delta_verify" else ("out",)
    native = [each for each in inspect.signature(getattr(plait, name)).parameters.values() if each.name not in outputs]
    assert list(inspect.signature(getattr(reference, name)).parameters.values()) == native


@pytest.mark.parametrize(
    ("rule", "model", "function"),
    [("gdn", "qwen3_5", "torch_recurrent_gated_delta_rule"), ("kda", "kimi_linear", "recurrent_kimi_delta_attention")],
)
def test_recurrence(rule, model, function):
    peer = inspect.unwrap(getattr(pytest.importorskip(f"transformers.models.{model}.modeling_{model}"), function))
    case = cases.tokens(rule, 2, 9, heads=cases.GROUPED, dtype=torch.float32)
    state = cases.pool(2, cases.GROUPED).double()
    want, final = peer(
        *(case[name].repeat_interleave(3, dim=2) for name in ("q", "k")),
        case["v"],
        g=case["g"],
        beta=case["beta"],
        initial_state=state.mT.float(),
        output_final_state=True,
        use_qk_l2norm_in_kernel=True,
    )
    assert_close(reference.delta_prefill(**case, state=state), want, 1e-5)
    assert_close(state, final.mT, 1e-5)


def test_norm():
    module = pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5").Qwen3_5RMSNormGated(40)
    case = cases.norm_case(5, 40, dtype=torch.float32)
    module.weight = torch.nn.Parameter(case["weight"], requires_grad=False)
    assert_close(reference.gated_norm(**case), module(case["x"], case["z"]), 1e-5)
