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
