"""The kernels that read and write other ranks' buffers, with every buffer on one device."""

import pytest
import torch

from plait import reference
from plait.core.checks import Dims
from plait.distributed.residual import mix_from_peers, mix_to_peers
from plait.residual.checks import checked_call
from tests.layouts import same_bits
from tests.residual.cases import HIDDEN, fused
from tests.support import assert_close, randn

pytestmark = pytest.mark.usefixtures("backend")
SIZES = [(1, 2, HIDDEN), (3, 2, HIDDEN), pytest.param(8, 300, 7168, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("has_addend", [False, True])
@pytest.mark.parametrize(("ranks", "tokens", "hidden"), SIZES)
def test_the_sum_of_all_buffers_is_rounded_and_mixed(ranks, tokens, hidden, has_addend):
    partials = [randn(ranks * tokens, hidden) for _ in range(ranks)]
    before, own = torch.stack(partials), slice((ranks - 1) * tokens, None)
    for nvb in (0, 1, 4):
        case = fused(tokens, nvb, hidden) | ({} if has_addend else {"addend": None})
        call = checked_call(Dims("test"), **case, nvb=nvb, eps=1e-6)
        mix_from_peers(call, [x[own] for x in partials])
        summed = case | {"prefix": sum(x[own].float() for x in partials).bfloat16()}
        summed["prefix_out"] = torch.empty_like(case["prefix"])
        assert_close(call.out, reference.attn_residual(**summed, nvb=nvb))
        assert same_bits(call.prefix_out, summed["prefix_out"])
    assert same_bits(torch.stack(partials), before)


@pytest.mark.parametrize(("ranks", "tokens", "hidden"), SIZES)
def test_every_buffer_gets_the_mix_and_nothing_else(ranks, tokens, hidden):
    case, outs = fused(tokens, 3, hidden), [randn(3 * tokens, hidden) for _ in range(ranks)]
    expected, own = torch.stack(outs), slice(tokens, 2 * tokens)
    mix_to_peers(checked_call(Dims("test"), **case, nvb=3, eps=1e-6), [x[own] for x in outs])
    assert_close(outs[0][own], reference.attn_residual(**case, nvb=3))
    expected[:, own] = outs[0][own]
    assert same_bits(torch.stack(outs), expected)
