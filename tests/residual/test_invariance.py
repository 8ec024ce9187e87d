"""In batch-invariant mode, a token's bits do not depend on its batch."""

import pytest

import plait
from tests.layouts import same_bits
from tests.residual.cases import HIDDEN, check, fused
from tests.support import DEVICE

MANY = 300 if DEVICE == "cuda" else 6  # more tokens than processors


@pytest.mark.parametrize("hidden", [HIDDEN, pytest.param(7168, marks=pytest.mark.gpu)])
def test_alone_and_in_any_batch(kernels, hidden):
    case = fused(MANY, 5, hidden)
    with plait.batch_invariant():
        expected = check(case, nvb=5)
        for tokens in ([0], [MANY - 1], [4, 1, 2]):
            some = {name: x[tokens] for name, x in case.items() if x.dim() > 1}
            assert same_bits(plait.attn_residual(**case | some, nvb=5), expected[tokens])


def test_even_bits_that_an_output_of_16_would_hide():
    case = {name: x.float() for name, x in fused(MANY, 5).items()}
    with plait.use_backend("triton"), plait.batch_invariant():
        alone = {name: x[:1] for name, x in case.items() if x.dim() > 1}
        assert same_bits(plait.attn_residual(**case | alone, nvb=5), check(case, nvb=5)[:1])
