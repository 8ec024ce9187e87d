"""Small cases of every kind, and a card with round ceilings."""

import pytest
import torch

from plait.bench.card import Card
from plait.bench.families import (
    AttentionCase,
    DecodeCase,
    Fp8DecodeCase,
    HostCase,
    LatentDecodeCase,
    PagedDecodeCase,
    PagedPrefillCase,
    PrefillCase,
    RaggedCase,
    RaggedLatentCase,
    ResidualCase,
    ResidualFormCase,
    ResidualPassCase,
    StepCase,
    VerifyCase,
)
from plait.bench.model.passes import ModelPass
from plait.startup.model import Attention, Linear, Residuals

_GDN = Linear(3, "gdn", 1, 2, 32, 32), Attention(1, 4, 2, 32, 32), None
_KDA = (
    Linear(5, "kda", 2, 2, 32, 32, lower_bound=-5.0),
    Attention(2, 2, 2, 48, 32, latent=(32, 16)),
    Residuals(7, 96, 2),
)
PASSES = [
    ModelPass(name, *shapes, *work)
    for name, shapes in (("GDN", _GDN), ("KDA", _KDA))
    for work in ((1, 70, False), (3, 40, True))
]
SMALL = [
    PrefillCase("gdn", 4, 8, (150, 7, 64), dim=32),
    PrefillCase("kda", 4, 4, (150, 7, 64), dim=32),
    PrefillCase("kda", 4, 4, (150, 1, 1), dim=32, gate="unbounded strong"),
    DecodeCase("gdn", 2, 4, 5, torch.float32, dim=32),
    DecodeCase("kda", 2, 2, 5, torch.bfloat16, dim=32),
    DecodeCase("kda", 2, 2, 5, torch.float32, ring=16, dim=32),
    StepCase(DecodeCase("gdn", 1, 2, 3, torch.float32, ring=4, dim=32)),
    StepCase(DecodeCase("kda", 2, 2, 3, torch.float32, dim=32)),
    VerifyCase(DecodeCase("gdn", 1, 2, 3, torch.float32, dim=32), (-1, 0, 1)),
    VerifyCase(DecodeCase("kda", 2, 2, 3, torch.float32, ring=16, dim=32), (-1, 0, 0, 2)),
    HostCase(DecodeCase("gdn", 1, 1, 1, torch.float32, dim=32)),
    ResidualCase(5, 4, hidden=96),
    ResidualFormCase(5, 8, hidden=96, form="add write"),
    ResidualFormCase(5, 2, hidden=96, form="separate"),
    ResidualPassCase(4, shared=True, depth=14, block=3, hidden=96),
    ResidualPassCase(4, shared=False, depth=14, block=3, hidden=96),
    AttentionCase(4, 2, 48, 32, 2, 70, causal=True),
    AttentionCase(4, 2, 32, 32, 2, 70),
    RaggedCase("packed-attention", "mixed", 4, 2, 32, (20, 3, 40), (20, 3, 40)),
    PagedPrefillCase(4, 2, 32, 32, 2, 70, causal=True, page_size=33),
    RaggedCase("paged-prefill", "chunk", 4, 2, 32, (40,), (100,)),
    RaggedCase("paged-prefill", "batch", 4, 2, 32, (20, 1, 4), (20, 50, 33)),
    PagedDecodeCase(4, 2, 32, 32, 3, 64),
    Fp8DecodeCase(4, 2, 32, 32, 3, 64),
    LatentDecodeCase(3, 1, 48, 32, 3, 70, page_size=64),
    RaggedLatentCase("latent-decode", "uneven", 3, 1, 48, (1, 1), (70, 5), 32),
    *(ways[0] for whole in PASSES for ways in whole.parts()),
]


@pytest.fixture(params=SMALL, ids=lambda case: f"{case.family} {case.name}")
def case(request):
    return request.param


@pytest.fixture
def small_cases():
    return SMALL


@pytest.fixture
def small_passes():
    return PASSES


@pytest.fixture
def card():
    return Card("Test card", terabytes_per_s=1.0, teraflops_per_s=100.0, launch_us=2.0)


@pytest.fixture
def torch_backend(monkeypatch):
    """The harness is what is tested here, so it gets the backend with nothing to compile, in subprocesses too."""
    monkeypatch.setenv("PLAIT_BACKEND", "torch")


@pytest.fixture
def timed(monkeypatch):
    """The GPU's clock always reads 32 us, and the host's 320. Lists the work that they were given."""
    runs = []

    def clock(run):
        run()
        runs.append(run.__self__)
        return 32.0

    monkeypatch.setattr("plait.bench.timing.time_graph", clock)
    monkeypatch.setattr("plait.bench.timing.time_host", lambda run: clock(run) * 10)
    return runs
