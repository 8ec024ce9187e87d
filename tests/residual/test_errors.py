"""Each error of `attn_residual`: what it says, and that nothing is written first."""

import math

import torch

import plait
from tests.refusals import assert_refused, by_message
from tests.residual.cases import HIDDEN, fused
from tests.support import randn

ROWS, BANK = randn(3, HIDDEN), randn(3, 4, HIDDEN)
SQUARE = randn(HIDDEN, HIDDEN)


@by_message(
    [
        ({"nvb": 5}, "nvb is 5, but must be from 0 to the bank's 4 rows: pass the number of rows written so far"),
        ({"nvb": -1}, "nvb is -1"),
        ({"nvb": 4}, "write_prefix stores the prefix in bank[:, 4], but the bank has only 4 rows: allocate a bank"),
        ({"nvb": torch.tensor(2)}, "nvb must be an int, got Tensor"),
        ({"nvb": True}, "nvb must be an int, got bool"),
        ({"eps": -1e-6}, "eps is -1e-06, but must be a finite number, 0 or more"),
        ({"eps": None}, "eps is None"),
        ({"norm_eps": math.nan}, "norm_eps is nan"),
        ({"prefix": ROWS[None]}, "must be [tokens, hidden]: flatten the axes before the last"),
        ({"prefix": ROWS.double()}, "prefix has dtype float64"),
        ({"bank": BANK.transpose(0, 1)}, "with tokens = 3 as in prefix"),
        ({"bank": BANK.float()}, "bank has dtype float32, but must be bfloat16"),
        ({"score_weight": ROWS[:1]}, f"score_weight has shape [1, {HIDDEN}], but must be [hidden]"),
        ({"norm_weight": ROWS[0, :8]}, "norm_weight has shape [8]"),
        ({"norm_weight": torch.nn.Parameter(ROWS[0])}, "norm_weight needs a gradient"),
        ({"addend": ROWS.float()}, "addend has dtype float32"),
        ({"prefix_out": ROWS[:2]}, f"prefix_out has shape [2, {HIDDEN}]"),
        ({"out": ROWS.to("meta")}, "out is on meta"),
        ({"out": ROWS, "prefix_out": ROWS}, "overlaps prefix_out"),
        ({"bank": BANK[:1].expand(3, -1, -1)}, "bank is written, but is an expanded view"),
        ({"bank": BANK, "out": BANK[:, 0], "write_prefix": False}, "overlaps"),
        ({"prefix": SQUARE[:3], "out": SQUARE.T[:3]}, "out is written, but overlaps prefix"),
    ]
)
def test_errors(change, message):
    case = fused() | {"out": randn(3, HIDDEN), "nvb": 2, "write_prefix": True}
    assert_refused(plait.attn_residual, case | change, message)


def test_no_hidden_size():
    case = {name: x[..., :0] for name, x in fused().items()}
    assert_refused(plait.attn_residual, case | {"nvb": 2}, "hidden must be at least 1")
