"""A new user's mistakes get the advice that fits them."""

import importlib
import sys

import pytest
import torch

import plait
from tests.support import ints, randn


def test_heads_before_tokens_is_not_blamed_on_a_flat_gate():
    x, gates = randn(1, 4, 10, 16), randn(1, 10, 4)
    with pytest.raises(plait.InputError, match=r"heads come after tokens.*transpose a heads-first tensor"):
        plait.delta_prefill(x, x, x, gates, gates)


def test_boundaries_without_their_zero_are_not_blamed_on_the_slots_alone():
    x, gates, pool = randn(10, 4, 16), randn(10, 4), randn(2, 4, 16, 16, dtype=torch.float32)
    with pytest.raises(plait.InputError, match=r"slots has shape.*starts with 0"):
        plait.delta_prefill(x, x, x, gates, gates, pool, cu_seqlens=ints([7, 10]), slots=ints([0, 1]))


def test_the_transformers_host_says_what_to_install(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("plait.hosts.transformers")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'transformers>=5\.17'"):
        importlib.import_module("plait.hosts.transformers")


@pytest.mark.parametrize(
    ("op", "rows"), [(plait.delta_prefill, (2, 3)), (plait.delta_decode, (2,)), (plait.delta_verify, (2, 3))]
)
def test_a_decay_factor_in_place_of_its_log_is_refused(op, rows, monkeypatch):
    monkeypatch.setenv("PLAIT_CHECK", "1")
    x, factor, pool = randn(*rows, 4, 16), randn(*rows, 4).sigmoid(), randn(2, 4, 16, 16, dtype=torch.float32)
    with pytest.raises(plait.InputError, match=r"pass g\.log\(\)"):
        op(x, x, x, factor, factor, pool)
    op(x, x, x, factor.log(), factor, pool)
    op(x, x, x, factor, factor, pool, gate=plait.Gate(randn(4)))
