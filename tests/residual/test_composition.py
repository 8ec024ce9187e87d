"""The residual op under torch.compile, CUDA graphs, streams and devices."""

import pytest
import torch

import plait
from plait.core.op import record_choices
from plait.residual.bank import premix_rows, score_rows
from tests.composition import Composes, check_graph_follows
from tests.residual.cases import HIDDEN, fused
from tests.residual.test_bank import check, inputs
from tests.support import ON_HOPPER, randn


def read(**tensors):
    return plait.attn_residual(**tensors, nvb=2, eps=1e-5)


def write_in_place(prefix_out, **tensors):
    return plait.attn_residual(**tensors, nvb=2, prefix_out=tensors["prefix"], write_prefix=True)


class TestResidual(Composes):
    @pytest.fixture(params=[read, write_in_place])
    def case(self, request):
        return request.param, fused(), fused()


class TestOnHopper:
    """`Composes` runs its GPU tests on `triton`."""

    pytestmark = pytest.mark.parametrize("backend", ["hopper"], indirect=True)

    @pytest.mark.parametrize("step", [read, write_in_place])
    def test_graph_replays_with_new_values(self, backend, step):
        step(**fused())
        check_graph_follows(step, fused(), fused())


def test_forcing_hopper_leaves_a_banks_shared_pass_to_triton():
    rows, scores = randn(2, 5, HIDDEN), randn(2, 5, 4, dtype=torch.float32)
    with plait.use_backend("hopper"), record_choices() as choices:
        score_rows(rows, randn(4, HIDDEN), scores, 1e-6)
        premix_rows(rows, scores)
    assert [choice.backend for choice in choices] == ["triton", "triton"]


@pytest.mark.skipif(not ON_HOPPER, reason="needs a Hopper GPU")
def test_a_bank_shares_passes_when_hopper_is_forced():
    with plait.use_backend("hopper"):
        assert check(inputs()) == 2
