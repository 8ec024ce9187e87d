"""rms_norm_gated."""

import pytest
import torch
from torch.nn.functional import layer_norm, rms_norm, silu
from torch.utils._python_dispatch import TorchDispatchMode

from plait.compat.sglang import rms_norm_gated
from tests.compat.cases import changed, check_against, composable, last_strided, phrase_id, raises
from tests.composition import Composes
from tests.delta.cases import norm_case
from tests.layouts import same_bits
from tests.support import randn

DIM = 120


def arguments(*axes, dtype=torch.bfloat16):
    case = norm_case(*axes, DIM, dtype=dtype)
    return case | {"x": case["x"] + 1, "bias": randn(DIM, dtype=dtype)}


def oracle(x, weight, bias, z=None, eps=1e-6, group_size=DIM, norm_before_gate=True, **rest):
    activation = torch.sigmoid if rest.get("activation") == "sigmoid" else silu
    x, gate = x.double(), 1 if z is None else activation(z.double().reshape(x.shape))
    groups = (x if norm_before_gate else x * gate).unflatten(-1, (DIM // group_size, group_size))
    y = (rms_norm if rest.get("is_rms_norm") else layer_norm)(groups, [group_size], eps=eps).flatten(-2)
    y = y * weight.double() + (0 if bias is None else bias.double())
    return y * gate if norm_before_gate else y


def check(case):
    assert check_against(oracle, rms_norm_gated, case).dtype == case["x"].dtype


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"is_rms_norm": True, "bias": None},
        {"is_rms_norm": True, "activation": "sigmoid", "group_size": 40, "eps": 0.5},
        {"norm_before_gate": False, "group_size": 40},
        {"norm_before_gate": False, "is_rms_norm": True, "activation": "sigmoid", "bias": None},
        {"z": None, "activation": "unused"},
    ],
    ids=" ".join,
)
def test_options(backend, changes):
    check(arguments(35) | changes)


def test_layer_norm_of_fp32_rows_far_from_zero(backend):
    case = arguments(5, dtype=torch.float32)
    check(case | {"x": case["x"] + 100, "activation": "silu"})


@pytest.mark.parametrize("axes", [(), (0,), (3, 5), (2, 3, 5), (2, 1, 3, 2)], ids=str)
def test_ranks(backend, axes):
    check(arguments(*axes))


def test_gate_by_head_from_a_wider_projection_is_not_copied(backend):
    case = arguments(15) | {"z": randn(5, 3, 2 * DIM)[..., DIM:]}
    check(case)

    class Addresses(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "plait":
                seen.append(args[1].data_ptr())
            return op(*args, **(kwargs or {}))

    seen = []
    with Addresses():
        rms_norm_gated(**case)
    assert seen == [case["z"].data_ptr()]


def test_any_strides(backend):
    check({name: last_strided(x) for name, x in arguments(3, 5).items()} | {"group_size": 40})


@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_batch_invariance(backend):
    case = arguments(35)
    alone = case | {name: case[name][20:21].clone() for name in "xz"}
    assert same_bits(rms_norm_gated(**alone), rms_norm_gated(**case)[20:21])


@pytest.mark.parametrize(
    ("kind", "phrase", "changes"),
    [
        (NotImplementedError, "activation='gelu' is not supported", {"activation": "gelu"}),
        (AssertionError, "group_size is 50, but must divide", {"group_size": 50}),
        (AssertionError, "group_size is 0", {"group_size": 0}),
        (AssertionError, "needs a last axis", {"x": lambda x: x[:, :0]}),
        (AssertionError, "z has shape [5, 120], but x has [6, 120]", {"z": lambda z: z[1:]}),
        (AssertionError, "z has shape [6, 3, 40]", {"z": lambda z: z.view(6, 3, 40)}),
        (AssertionError, "weight has shape [40]", {"weight": lambda x: x[:40], "group_size": 40}),
        (AssertionError, "bias has shape [1, 120]", {"bias": lambda x: x[None]}),
        (AssertionError, "eps is -1.0", {"eps": -1}),
    ],
    ids=phrase_id,
)
def test_refusals(kind, phrase, changes):
    raises(kind, phrase, rms_norm_gated, changed(arguments(6), changes))


class TestComposes(Composes):
    @pytest.fixture
    def case(self):
        options = {"norm_before_gate": False, "group_size": 40}
        return composable(rms_norm_gated, arguments(35) | options, arguments(35))
