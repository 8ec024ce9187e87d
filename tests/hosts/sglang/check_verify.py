from unittest import mock

import pytest

from tests.hosts.sglang.comparing import assert_same, in_graph, on_plait, on_sglang
from tests.hosts.sglang.layers import Layer
from tests.support import DEVICE

OPS = "draft_conv", "delta_recurrent"
SLOTS, DRAFTS = [4, 1, -1], 4
LIVE = 2 * DRAFTS


@pytest.mark.parametrize(
    ("model", "options"),
    [("qwen", {}), ("qwen", {"tree": True}), ("kimi", {"tree": True}), ("k3", {"ring": 8, "raw_ring": True})],
    ids=["qwen-chain", "qwen-tree", "kimi-tree", "k3-ring"],
)
def test_a_padded_verify(model, options):
    ours, theirs = (Layer(model, drafts=DRAFTS, **options) for _ in range(2))
    out, expected = on_plait(in_graph(ours.verify(SLOTS), ours.slots), *OPS), on_sglang(theirs.verify(SLOTS))
    assert_same({"out": out[:, :LIVE], **ours.pools()}, {"out": expected[:, :LIVE], **theirs.pools()})


def test_qwens_circular_ring_keeps_sglangs_kernel_after_plaits_convolution():
    ours, theirs = (Layer("qwen", drafts=DRAFTS, ring=16) for _ in range(2))
    for layer in (ours, theirs):
        layer.circle_ring()
    out, expected = on_plait(ours.verify(SLOTS), "draft_conv"), on_sglang(theirs.verify(SLOTS))
    assert_same({"out": out[:, :LIVE], **ours.pools()}, {"out": expected[:, :LIVE], **theirs.pools()})


def test_the_fused_kda_verify_is_routed():
    ours, theirs = (Layer("k3", drafts=DRAFTS) for _ in range(2))
    ours.fuse_verify()
    theirs.fuse_verify()
    if DEVICE == "cpu":
        theirs.backend._can_run_fused_chain_verify = lambda **tensors: True
    fused = theirs.backend._fused_chain_verify_fn = mock.Mock(wraps=theirs.backend._fused_chain_verify_fn)
    out = on_plait(ours.verify(SLOTS[:2]), *OPS)
    expected = on_sglang(theirs.verify(SLOTS[:2]))
    fused.assert_called_once()
    # Only the unfused path writes the convolution's pool. SGLang's commit overwrites that from the windows.
    assert_same({**ours.pools(), "conv": out}, {**theirs.pools(), "conv": expected})
