"""`plait warmup --host sglang` must make every kind of call that SGLang's backends do."""

import logging
from unittest import mock

import pytest
import torch
import triton
from sglang.kernels.ops.attention.fla.layernorm_gated import RMSNorm
from sglang.kernels.ops.attention.triton_gdn_fused_proj import qwen3_5_gdn_prefill_projection_views
from sglang.srt.environ import third_party_cache_defaults
from sglang.srt.layers.attention import flashattention_backend
from sglang.srt.layers.attn_residual import AttnResidual

import plait
from plait.bench.model.configs import QWEN_35B
from plait.core.op import Op
from plait.hosts.sglang import rehearsal
from plait.startup.model import Attention, Linear, Model, Residuals
from plait.startup.rehearsal import Decode, Prefill, Serving
from tests.hosts.sglang.caches import paged
from tests.hosts.sglang.host import DTYPE
from tests.hosts.sglang.layers import Layer
from tests.hosts.sglang.residuals import modules_of
from tests.support import DEVICE, randn

HEADS = {"qwen": (2, 4), "kimi": (2, 2), "k3": (2, 2)}


def kind_of(x):
    """What a kernel is compiled for, but for sizes and alignment."""
    if isinstance(x, torch.Tensor):
        return x.dtype, x.dim(), [axis for axis in range(x.dim()) if x.stride(axis) == 1 < x.shape[axis]]
    return x if x is None or isinstance(x, bool) else type(x)


def kinds_of_calls(*steps):
    kinds = set()

    def note(op, call):
        kinds.add(f"{op.name} { ({name: kind_of(x) for name, x in call._asdict().items() if x is not None}) }")

    with mock.patch.object(Op, "__call__", note), torch.device(DEVICE):  # under a default device, no shortcuts
        for step in steps:
            step()
    return kinds


@pytest.fixture
def assert_rehearsed(monkeypatch, caplog):
    monkeypatch.setattr(rehearsal, "PREFILLS", [Prefill(257, 3)])
    monkeypatch.setattr(rehearsal, "decodes", lambda *layer: [Decode(3, 6)])
    monkeypatch.setattr(rehearsal, "REQUESTS", [3])
    monkeypatch.setattr(rehearsal, "TOKENS", [2])

    def assert_rehearsed(model, steps, ring=0, drafts=0, dtype=DTYPE):
        serving = Serving(dtype, torch.float32, dtype, None, ring, drafts)
        served, rehearsed = kinds_of_calls(*steps), kinds_of_calls(lambda: rehearsal.rehearse(model, serving))
        assert served
        unrehearsed = sorted(served - rehearsed)
        assert not unrehearsed, "\n".join([*unrehearsed, "are not among", *sorted(rehearsed)])
        assert not [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]

    return assert_rehearsed


def model_of(name, heads=None):
    rule, bound = "gdn" if name == "qwen" else "kda", -5.0 if name == "k3" else None
    linear = Linear(1, rule, *(heads or HEADS[name]), lower_bound=bound)
    return Model(linear, None, config={"model_type": "qwen3_next"})


@pytest.mark.parametrize("ring", [0, 16])
@pytest.mark.parametrize("name", HEADS)
def test_prefill_and_decode(name, ring, assert_rehearsed):
    layer = Layer(name, heads=HEADS[name], ring=ring)
    steps = [layer.prefill([70, 3], [4, 1], tracked) for tracked in (None, [2, None])]
    steps += [layer.decode([4, 1], [0, 0] if ring else None, flush) for flush in (None, [0, 1] if ring else None)]
    assert_rehearsed(model_of(name), steps, ring=ring)


def test_qwen3_5_has_the_other_norm(assert_rehearsed):
    norm, x = RMSNorm(128, device=DEVICE, dtype=DTYPE), randn(8, 128, dtype=DTYPE)
    _, z, _, _ = qwen3_5_gdn_prefill_projection_views(randn(2, 1536, dtype=DTYPE), randn(2, 8), 2, 4, 128, 128)
    steps = lambda: norm(x, z), lambda: norm(x, z.reshape(x.shape)), Layer("qwen", heads=(2, 4)).prefill([9, 2], [4, 1])
    assert_rehearsed(Model(model_of("qwen").linear, None), steps)


def test_k3s_fused_decode(assert_rehearsed):
    layer = Layer("k3", heads=(12, 12), dtype=torch.bfloat16)
    layer.fuse_decode(2)
    assert_rehearsed(model_of("k3", (12, 12)), [layer.decode([4, 1])], dtype=torch.bfloat16)
    assert layer.layer._k3_onorm_consumed


@pytest.mark.parametrize(("name", "ring"), [("qwen", 0), ("kimi", 0), ("k3", 8)])
def test_verify(name, ring, assert_rehearsed):
    options = {"heads": HEADS[name], "drafts": 4, "ring": ring, "raw_ring": bool(ring)}
    steps = [Layer(name, tree=tree, **options).verify([4, 1]) for tree in {False, not ring}]
    assert_rehearsed(model_of(name), steps, ring=ring, drafts=4)


@pytest.mark.parametrize("latent", [False, True])
def test_attention(latent, assert_rehearsed):
    shape = Attention(1, 8, 8, 192, 128, (512, 64)) if latent else Attention(1, 8, 1, 256, 256)
    call = paged([1, 1, 1], [300, 41, 1], latent=latent)
    assert_rehearsed(Model(None, shape), [lambda: flashattention_backend.flash_attn_with_kvcache(**call)])


def test_residuals(assert_rehearsed):
    hidden, pending = randn(2, 2, 2048, dtype=DTYPE)
    residual, modules = AttnResidual(hidden, 2), modules_of(2048)
    reads = (None, True), (None, False), (pending, False), (pending, True)
    steps = [lambda read=read: residual.forward(hidden, read[0], *modules, write=read[1]) for read in reads]
    assert_rehearsed(Model(None, None, Residuals(4, 2048, 2)), steps)


@pytest.mark.parametrize("variable", [None, "SGLANG_CACHE_DIR", "TRITON_CACHE_DIR"])
def test_it_fills_the_cache_that_the_server_reads(variable, monkeypatch, tmp_path):
    for name in ("SGLANG_CACHE_DIR", "TRITON_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, str(tmp_path))
    plait.warmup(QWEN_35B, host="sglang", device="cpu")
    expected = str(tmp_path) if variable == "TRITON_CACHE_DIR" else third_party_cache_defaults()["TRITON_CACHE_DIR"]
    assert triton.knobs.cache.dir == expected
