"""`flash_attn_combine` and SGLang's `merge_state_triton`, whose LSEs have heads last."""

import pytest
import torch

from plait import reference
from plait.compat import flash_attn3, flash_attn4
from plait.compat.sglang import merge_state_triton
from tests.compat.cases import changed, phrase_id, raises
from tests.compat.flash_cases import assert_both_close
from tests.softmax.cases import DIM, HEADS, dense
from tests.support import boundaries, ints, randn

FA3, FA4 = flash_attn3.flash_attn_combine, flash_attn4.flash_attn_combine


def parts(*axes, dtype=torch.float32):
    return randn(*axes, HEADS, DIM, dtype=dtype), randn(*axes, HEADS, dtype=torch.float32)


def merged(outs, lses):
    out, lse = reference.merge_attention(outs, lses.mT)
    return out, lse.mT


@pytest.mark.parametrize("combine", [FA3, FA4])
def test_attention_in_two_halves(combine):
    q, k, v = dense(2, 3, 10).values()
    halves = [
        flash_attn3.flash_attn_func(q, k[:, at], v[:, at], return_attn_probs=True) for at in (slice(4), slice(4, 10))
    ]
    outs, lses = map(torch.stack, zip(*halves, strict=True))
    out, lse = reference.attention(q, k, v, return_lse=True)
    result = combine(outs.float(), lses.mT, out_dtype=torch.bfloat16)
    assert result[0].dtype == torch.bfloat16
    assert_both_close(result, (out, lse.mT))


def test_packed_parts_into_the_callers_out(backend):
    outs, lses = parts(3, 2)
    assert_both_close(FA4(outs, lses), merged(outs, lses))
    out = torch.empty_like(outs[0])
    result = FA4(outs, lses, out, virtual_batch_idx=ints([0]), return_lse=False)
    assert result[0] is out
    assert result[1] is None
    assert torch.equal(out, FA4(outs, lses)[0])


@pytest.mark.parametrize(
    ("axes", "lengths", "used"),
    [
        ((2, 3), {"seqused": ints([1, 3])}, [[1, 0, 0], [1, 1, 1]]),
        ((3,), {"seqused": ints([2])}, [1, 1, 0]),
        ((6,), {"cu_seqlens": boundaries([2, 0, 3])}, [1, 1, 1, 1, 1, 0]),
        ((6,), {"cu_seqlens": boundaries([2, 0, 3]), "seqused": ints([1, 0, 2])}, [1, 0, 1, 1, 0, 0]),
        ((2,), {"cu_seqlens": boundaries([])}, [0, 0]),
    ],
)
def test_rows_of_no_request_are_empty_whatever_they_hold(axes, lengths, used):
    (outs, lses), unused = parts(2, *axes), ints(used) == 0
    out, lse = merged(outs, lses)
    outs[:, unused], lses[:, unused], out[unused], lse[unused] = torch.nan, torch.nan, 0, -torch.inf
    assert_both_close(FA4(outs, lses, **lengths), (out, lse))


@pytest.mark.parametrize("in_place", [False, True])
def test_sglang_reads_either_infinity_as_empty(backend, in_place):
    outs, lses = parts(2, 3, dtype=torch.bfloat16)
    outs[0, :2], lses[0, 0], lses[0, 1], lses[1, 1] = torch.nan, torch.inf, -torch.inf, torch.inf
    expected, targets = merged(outs, lses), (outs[0], lses[0]) if in_place else ()
    result = merge_state_triton(outs[0], lses[0], outs[1], lses[1], *targets)
    assert_both_close(result, expected)
    assert all(x.is_contiguous() for x in result)
    assert all(x is target for x, target in zip(result, targets, strict=False))


@pytest.mark.parametrize(
    ("function", "kind", "phrase", "changes"),
    [
        (FA3, RuntimeError, "needs .transpose(-1, -2)", {"lse_partial": lambda x: x.mT}),
        (FA3, RuntimeError, "lse_partial has dtype bfloat16", {"lse_partial": torch.Tensor.bfloat16}),
        (FA3, RuntimeError, "out_dtype is torch.int32", {"out_dtype": torch.int32}),
        (FA3, RuntimeError, "out has dtype bfloat16", {"out": randn(2, 3, HEADS, DIM), "out_dtype": torch.float16}),
        (FA3, RuntimeError, "out has shape", {"out": randn(2, 3, HEADS, 8)}),
        (FA4, AssertionError, "4 or 5 dimensions", {"out_partial": lambda x: x[0, 0]}),
        (FA4, AssertionError, "out_partial is dense", {"cu_seqlens": boundaries([3, 3])}),
        (FA4, AssertionError, "seqused has shape", {"seqused": ints([3])}),
    ],
    ids=phrase_id,
)
def test_checks(function, kind, phrase, changes):
    raises(
        kind, phrase, function, changed(dict(zip(("out_partial", "lse_partial"), parts(2, 2, 3), strict=True)), changes)
    )


@pytest.mark.parametrize("name", ["suffix_output", "suffix_lse", "output", "output_lse"])
def test_sglang_checks_every_shape_before_it_writes(name):
    outs, lses = parts(3, 3)
    arguments = dict(zip(("prefix_output", "suffix_output", "output"), outs, strict=True))
    arguments |= dict(zip(("prefix_lse", "suffix_lse", "output_lse"), lses, strict=True))
    raises(ValueError, f"{name} has shape", merge_state_triton, changed(arguments, {name: lambda x: x[:2]}))
