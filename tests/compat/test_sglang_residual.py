import pytest
import torch

from plait import reference
from plait.compat.sglang import attn_res_fused_tma
from tests.compat.cases import changed, last_strided, on_meta, phrase_id, raises
from tests.support import assert_close, randn

ROWS, HIDDEN = 12, 200


def arguments_of(tokens=3):
    tensors = {"prefix_sum": randn(tokens, HIDDEN), "bank": randn(tokens, ROWS, HIDDEN), "cw": 0.1 * randn(HIDDEN)}
    return tensors | {"ow": randn(HIDDEN), "out": randn(tokens, HIDDEN), "nvb": 2, "eps": 0.05}


@pytest.mark.parametrize(
    ("nvb", "write_prefix", "cw_dtype"),
    [(0, True, torch.bfloat16), (3, False, torch.float32), (11, True, torch.bfloat16), (12, False, torch.bfloat16)],
)
def test_any_row_count_and_hidden_size(backend, nvb, write_prefix, cw_dtype):
    prefix, bank, cw, ow, out, _, eps = arguments_of().values()
    bank[:, nvb:], cw = torch.nan, cw.to(cw_dtype)
    expected_bank = bank.clone()
    assert attn_res_fused_tma(prefix, bank, cw, ow, out, nvb, eps, write_prefix=write_prefix) is None
    expected = reference.attn_residual(prefix, expected_bank, cw, ow, nvb=nvb, eps=eps, write_prefix=write_prefix)
    assert_close(out, expected)
    assert torch.equal(bank.nan_to_num(7), expected_bank.nan_to_num(7))


@pytest.mark.parametrize("tokens", [0, 3])
@pytest.mark.parametrize(
    ("kind", "phrase", "changes"),
    [
        (ValueError, "nvb must be in [0, 12], got 13", {"nvb": 13, "ow": last_strided}),
        (ValueError, "nvb must be in [0, 12], got -1", {"nvb": -1}),
        (ValueError, "nvb must be in [0, 11], got 12", {"nvb": 12, "write_prefix": True}),
        (RuntimeError, "nvb must be an int", {"nvb": None}),
        (RuntimeError, "out must be a tensor", {"out": None}),
        (RuntimeError, "ow must be contiguous", {"ow": last_strided}),
        (RuntimeError, "out must be contiguous bfloat16", {"out": torch.Tensor.float}),
        (RuntimeError, "score_weight is cw here", {"cw": lambda cw: cw[:-1]}),
        (RuntimeError, "bank has shape", {"bank": randn(ROWS, HIDDEN)}),
        (RuntimeError, "bank is on meta", {"bank": on_meta}),
    ],
    ids=phrase_id,
)
def test_checks(tokens, kind, phrase, changes):
    message = raises(kind, phrase, attn_res_fused_tma, changed(arguments_of(tokens), changes))
    assert "clamp" not in message
