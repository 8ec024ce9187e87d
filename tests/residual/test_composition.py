"""The residual op under torch.compile, CUDA graphs, streams and devices."""

import pytest

import plait
from tests.composition import Composes
from tests.residual.cases import fused


def read(**tensors):
    return plait.attn_residual(**tensors, nvb=2, eps=1e-5)


def write_in_place(prefix_out, **tensors):
    return plait.attn_residual(**tensors, nvb=2, prefix_out=tensors["prefix"], write_prefix=True)


class TestResidual(Composes):
    @pytest.fixture(params=[read, write_in_place])
    def case(self, request):
        return request.param, fused(), fused()
