"""gated_norm."""

import pytest
import torch
from hypothesis import given, strategies

import plait
from plait import reference
from tests.delta.cases import check, norm_case
from tests.support import assert_close, randn

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_activations(activation, dtype):
    check(plait.gated_norm, norm_case(5, 3, 128, dtype=dtype) | {"activation": activation})


@pytest.mark.parametrize("shape", [(7, 192), (2, 3, 5, 256), (3, 1), (2, 4100), (0, 4, 40)], ids=str)
def test_shapes(shape):
    check(plait.gated_norm, norm_case(*shape))


def test_fp32_gate_and_weight_with_bf16_x():
    check(plait.gated_norm, norm_case(5, 40, dtype=torch.float32) | {"x": randn(5, 40)})


@pytest.mark.parametrize(("size", "eps"), [(0, 1e-6), (1e-3, 1e-6), (1e-3, 1e-5), (1e-6, 0), (1e6, 1e-6)])
def test_eps_and_extreme_sizes(size, eps):
    case = norm_case(5, 4, 40)
    check(plait.gated_norm, case | {"x": size * case["x"], "z": 100 * case["z"], "eps": eps})


def test_out_may_be_x():
    case = norm_case(5, 4, 40)
    want = reference.gated_norm(**case)
    assert plait.gated_norm(**case, out=case["x"]) is case["x"]
    assert_close(case["x"], want)


@given(axes=strategies.lists(strategies.integers(1, 7), min_size=1, max_size=3))
def test_random_shapes(axes):
    check(plait.gated_norm, norm_case(*axes, 40))
