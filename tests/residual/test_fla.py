"""`plait.compat.fla.fused_attnres`. It is here to run on every backend that the residual has."""

import importlib.util

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from plait import reference
from plait.compat.fla import fused_attnres
from tests.compat.cases import changed, last_strided, phrase_id, raises
from tests.composition import Composes
from tests.layouts import same_bits
from tests.residual.cases import HIDDEN
from tests.support import assert_close, randn


def arguments_of(count=3, shape=(2,), hidden=HIDDEN, dtype=torch.bfloat16):
    return {
        "query": randn(hidden, dtype=dtype) * 2 * hidden**-0.5,
        "residuals": [randn(*shape, hidden, dtype=dtype) * (1 + index % 3) for index in range(count)],
        "rms_weight": randn(hidden, dtype=dtype),
        "output_rms_weight": randn(hidden, dtype=dtype),
    }


def expected_of(query, residuals, rms_weight, output_rms_weight=None, rms_eps=1e-6, scale=1.0):
    rows = torch.stack(list(residuals), -2).reshape(-1, len(residuals), len(rms_weight))
    weight = query.flatten().double() * rms_weight.double() * scale
    out = reference.attn_residual(rows[:, -1], rows, weight, output_rms_weight, nvb=len(residuals) - 1, eps=rms_eps)
    return out.view(residuals[0].shape)


def check(arguments):
    before = [x.clone() for x in arguments["residuals"]]
    out = fused_attnres(**arguments)
    assert out.dtype == before[0].dtype
    assert_close(out, expected_of(**arguments))
    assert all(map(same_bits, arguments["residuals"], before))


@pytest.mark.parametrize("count", [1, 2, 3, 6, 9, 12])
def test_row_counts(backend, count):
    check(arguments_of(count))


@pytest.mark.parametrize("shape", [(), (2, 1, 2), (0,), (2, 0)])
def test_leading_axes(backend, shape):
    check(arguments_of(shape=shape))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_options(backend, dtype):
    arguments = arguments_of(dtype=dtype) | {"output_rms_weight": None, "rms_eps": 0.5, "scale": -0.7}
    check(arguments | {"query": arguments["query"][:, None]})


def test_views_and_repeats(backend):
    arguments, bank = arguments_of(), randn(2, 4, HIDDEN)
    first, *_ = arguments["residuals"]
    check(arguments | {"residuals": (bank[:, 2], first, last_strided(first), bank[:, 0], first)})


@pytest.mark.parametrize("count", [1, 4, 5])
def test_the_weights_mix_the_rows_to_the_result(backend, count):
    arguments = arguments_of(count, (2, 1)) | {"output_rms_weight": None, "scale": 0.5}
    out, weights = fused_attnres(**arguments, return_weights=True)
    assert (weights.shape, weights.dtype) == ((count, 2, 1), torch.float32)
    assert_close(out, expected_of(**arguments))
    assert_close((weights[..., None] * torch.stack(arguments["residuals"])).sum(0), expected_of(**arguments))


@pytest.mark.gpu
def test_full_size_and_with_shortcuts(backend):
    for _ in range(4):
        check(arguments_of(9, (300,), 7168))


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.addresses = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if torch.is_tensor(result) and result.numel():
            self.addresses.add(result.untyped_storage().data_ptr())
        return result


def test_no_row_is_copied(kernels):
    bank = randn(2, 4, HIDDEN)
    arguments = arguments_of()
    arguments["residuals"][:2] = bank[:, 1], bank[:, 3]
    with Allocations() as seen:
        out = fused_attnres(**arguments)
    given = {x.untyped_storage().data_ptr() for x in (out, arguments["query"], *arguments["residuals"])}
    assert out.data_ptr() in seen.addresses
    assert seen.addresses <= given


@pytest.mark.gpu
@pytest.mark.skipif(importlib.util.find_spec("fla") is None, reason="needs fla-core")
def test_against_fla():
    from fla.ops.attnres import fused_attnres as theirs

    arguments = arguments_of(5, (2, 3)) | {"scale": 0.5, "return_weights": True}
    for actual, expected in zip(fused_attnres(**arguments), theirs(**arguments), strict=True):
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("phrase", "changes"),
    [
        ("residuals must contain at least one source", {"residuals": []}),
        ("checkpoint_level must be 0 or 1, got 2", {"checkpoint_level": 2}),
        (f"residuals[1] has shape [1, {HIDDEN}]", {"residuals": lambda rows: [rows[0], rows[1][:1]]}),
        ("residuals[1] has dtype float32", {"residuals": lambda rows: [rows[0], rows[1].float()]}),
        ("residuals[0] has shape []", {"residuals": lambda rows: [rows[0][0, 0]]}),
        (f"query has shape [2, {HIDDEN // 2}]", {"query": lambda query: query.view(2, -1)}),
        ("rms_weight must be a tensor", {"rms_weight": None}),
        ("output_rms_weight has shape [8]", {"output_rms_weight": lambda weight: weight[:8]}),
        ("query needs a gradient", {"query": torch.nn.Parameter}),
        ("scale is inf", {"scale": torch.inf}),
        ("rms_eps is -1", {"rms_eps": -1}),
    ],
    ids=phrase_id,
)
def test_checks(phrase, changes):
    raises(ValueError, phrase, fused_attnres, changed(arguments_of(), changes))


def step(first, second, third, **weights):
    return fused_attnres(residuals=[first, second, third], **weights, return_weights=True)


def step_tensors():
    arguments = arguments_of()
    return dict(zip(("first", "second", "third"), arguments.pop("residuals"), strict=True)) | arguments


class TestComposition(Composes):
    @pytest.fixture
    def case(self):
        return step, step_tensors(), step_tensors()
