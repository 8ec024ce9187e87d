"""Inputs for the residual tests, and the comparison with the reference."""

import math

import torch

import plait
from plait import reference
from tests.layouts import same_bits
from tests.support import ON_HOPPER, assert_close, randn

HIDDEN = 2064 if ON_HOPPER else 208  # the Hopper kernel takes only wide rows, and the interpreter is slow on them


def tensors(tokens=3, nvb=2, hidden=HIDDEN, dtype=torch.bfloat16):
    """The bank has two unused rows of NaN. Rows differ in size, and scores are a few units apart."""
    bank = randn(tokens, nvb + 2, hidden, dtype=dtype) * (randn(tokens, nvb + 2, 1, dtype=dtype).abs() + 0.2)
    bank[:, nvb:] = math.nan
    return {
        "prefix": randn(tokens, hidden, dtype=dtype),
        "bank": bank,
        "score_weight": randn(hidden, dtype=dtype) * 2 * hidden**-0.5,
        "norm_weight": randn(hidden, dtype=dtype),
    }


def fused(tokens=3, nvb=2, hidden=HIDDEN, dtype=torch.bfloat16):
    addend, prefix_out = randn(2, tokens, hidden, dtype=dtype)
    return tensors(tokens, nvb, hidden, dtype) | {"addend": addend, "prefix_out": prefix_out}


def check(case, out=None, **options):
    """Compares the result with the reference's, and every argument but `out` afterwards bit for bit."""
    copies = {name: x.clone() for name, x in case.items()}
    expected = reference.attn_residual(**copies, **options)
    actual = plait.attn_residual(**case, **options, out=out)
    assert actual.dtype == case["prefix"].dtype
    assert out is None or actual is out
    assert_close(actual, expected)
    for name, x in case.items():
        if x is not out:
            assert same_bits(x, copies["prefix_out" if x is case.get("prefix_out") else name]), name
    return actual
