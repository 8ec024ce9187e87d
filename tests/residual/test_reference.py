"""The reference itself, against values worked out by hand."""

import math

import pytest
import torch

from plait import reference


def test_scores_use_normalised_rows_and_the_mix_raw_ones():
    bank, prefix = torch.tensor([[[2.0, 2.0], [math.nan, math.nan]]]), torch.tensor([[-4.0, 4.0]])
    score_weight = torch.tensor([math.log(3) / 2, 0], dtype=torch.float64)  # weights of 3/4 and 1/4
    mixed = reference.attn_residual(prefix, bank, score_weight, nvb=1, eps=0)
    assert mixed[0].tolist() == pytest.approx([0.5, 2.5])
    normed = reference.attn_residual(prefix, bank, score_weight, torch.tensor([2.0, -1.0]), nvb=1, eps=0, norm_eps=0.75)
    assert normed[0].tolist() == pytest.approx([0.5, -1.25])


def test_the_sum_is_rounded_and_then_stored():
    prefix, addend, prefix_out, bank = (torch.full((1, 1), x, dtype=torch.bfloat16) for x in (256, 1.5, 0, 0))
    options = {"addend": addend, "prefix_out": prefix_out, "write_prefix": True}
    out = reference.attn_residual(prefix, bank[None], torch.ones(1), nvb=0, **options)
    assert (out.item(), prefix_out.item(), bank.item(), prefix.item()) == (258, 258, 258, 256)
