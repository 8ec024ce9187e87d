"""Every op, with each of its overloads, passes all of `torch.library.opcheck`."""

import functools
import importlib
import pkgutil

import pytest
import torch

import plait
from plait.delta.draft_conv import Tree, Windows, draft_conv
from plait.delta.recurrent import InputRing, Snapshots, Softplus, delta_recurrent
from plait.softmax.rotary import Rotary, rotate
from tests.compile import model
from tests.compile.model import CHANNELS, DIM, DRAFTS, HEADS, RECORDS, SLOTS
from tests.composition import OpCalls, check_op
from tests.distributed.test_compile import OPS as DISTRIBUTED_OPS
from tests.support import ints, randn

OPS = [
    *("attention", "append_kv", "merge_attention", "rotary", "attn_residual", "residual_score", "residual_premix"),
    *("delta_prefill", "delta_decode", "delta_verify", "delta_commit", "delta_recurrent", "causal_conv", "draft_conv"),
    *("gated_norm", "replay_advance", "replay_flush", "replay_reset", "lend", "take_back", "copy_of"),
]


def private_step(x, layer):
    rows, gates, slots, requests = x["drafts"], x["drafts_gates"], x["slots"], len(x["slots"])
    rotate(rows, rows, Rotary(*randn(2, 9, DIM // 2), x["past"], interleaved=False, queries_advance=True))
    ring = InputRing(*layer.ring[:3], torch.zeros_like(layer.ring.g))
    assert ring.g.shape == (SLOTS, HEADS, RECORDS)
    delta_recurrent(
        *(rows, rows, rows, gates, gates, layer.state),
        **{"cu_seqlens": None, "slots": slots, "normalize_qk": True, "scale": None, "update_state": True},
        gate=plait.Gate(randn(HEADS), randn(HEADS)),
        softplus=Softplus(1.0, 20.0),
        snapshots=Snapshots(layer.state.new_zeros(requests, DRAFTS, HEADS, DIM, DIM), None, x["parents"]),
        ring=ring,
    )
    draft_conv(
        *(randn(requests, DRAFTS, CHANNELS), x["conv_weight"], None, layer.conv_state),
        **{"slots": slots, "silu": True, "pad_slot": -1, "accepted": None},
        windows=Windows(randn(requests, DRAFTS, CHANNELS, 3), None),
        tree=Tree(ints([[1, -1, -1]] * requests), ints([[-1, 2, -1]] * requests), x["parents"].clone()),
    )
    torch.ops.plait.copy_of(layer.v_cache[1:])
    torch.ops.plait.lend(layer.v_cache, torch.zeros_like(layer.v_cache))
    torch.ops.plait.take_back(layer.v_cache, torch.zeros_like(layer.v_cache), layer.k_cache)


@functools.cache
def calls():
    """The last of each op."""
    x, layers = model.batch(3, 9), model.gathered(**model.separate())
    with OpCalls() as recorder:
        model.whole_step(x, layers)
        private_step(x, layers[0])
    return {op._opname: (op, arguments) for op, arguments in recorder.calls}


@pytest.mark.parametrize("name", OPS)
def test_opcheck(name):
    check_op(*calls()[name])


def test_no_op_is_left_out():
    for package in ("softmax", "delta", "residual", "distributed", "compat"):
        for module in pkgutil.walk_packages([f"{plait.__path__[0]}/{package}"], f"plait.{package}."):
            if not {"portable", "hopper"} & set(module.name.split(".")):  # kernels define no op
                importlib.import_module(module.name)
    names = [
        name.removeprefix("plait::") for name in torch._C._dispatch_get_all_op_names() if name.startswith("plait::")
    ]
    assert {name.removesuffix(".on_bases") for name in names} == {*OPS, *DISTRIBUTED_OPS}
