"""The residual op under torch.compile, CUDA graphs, streams and devices."""

import pytest

import plait
from tests.composition import Composes, check_graph_follows
from tests.residual.cases import fused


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
