"""Among the last requests of a large batch on a ring, those that flush go first. That must change no result."""

import pytest
import torch

import plait
from plait.core.shortcut import forget_shortcuts
from tests.delta.cases import Heads, check, check_poisoned, cloned, decode_case, fused, with_ring

pytestmark = [
    pytest.mark.gluon_too,
    pytest.mark.usefixtures("unchecked_kernels"),
    pytest.mark.parametrize("kernels", ["hopper"], indirect=True),
]

FULL = 3  # the cursor at which a ring of 4 flushes
FIRST_PAIRED = "plait.delta.hopper.decode.first_paired"


@pytest.mark.parametrize("first_paired", [0, 1, 4])
@pytest.mark.parametrize(("vary", "per_request"), [(dict, False), (fused, True)], ids=["bare", "fused"])
def test_every_kind_of_partner(monkeypatch, first_paired, vary, per_request):
    monkeypatch.setattr(FIRST_PAIRED, lambda *_: first_paired)
    case = vary(decode_case("gdn softplus", 9, slots=[4, -1, 0, 9, 2, 7, 1, 5, 3]))
    cursors, forced = [1, 99, FULL, FULL, 0, 2, FULL, FULL, 2], [0] * 8 + [1]
    check(plait.delta_decode, with_ring(case, 4, cursors, forced, per_request))


@pytest.mark.parametrize("bad", [0, 2])
def test_a_partner_with_a_cursor_out_of_range(monkeypatch, bad):
    monkeypatch.setattr(FIRST_PAIRED, lambda *_: 0)
    cursors = [1, 0, FULL]
    cursors[bad] = 4
    check_poisoned(plait.delta_decode, with_ring(decode_case("gdn softplus", 3), 4, cursors), bad, slice(bad, bad + 1))


def test_a_batch_of_several_waves_keeps_its_bits(monkeypatch):
    requests, heads = 41, Heads(32, 32, 128, 128)
    case = with_ring(decode_case("kda bounded", requests, heads=heads), 4, [i % 4 for i in range(requests)])
    check(plait.delta_decode, cloned(case))
    in_order, out = cloned(case), plait.delta_decode(**case)
    forget_shortcuts()
    monkeypatch.setattr(FIRST_PAIRED, lambda *_: requests)
    assert torch.equal(plait.delta_decode(**in_order), out)
    torch.testing.assert_close(in_order["state"], case["state"], rtol=0, atol=0, equal_nan=True)
