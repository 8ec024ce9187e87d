"""With a GPU the tests run on it. Without one, the Triton kernels run on the CPU in Triton's interpreter."""

import os

import pytest
import torch
from hypothesis import HealthCheck, settings

import plait
from plait.core.shortcut import forget_shortcuts
from tests.support import DEVICE

if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"
    from tests import interpreter

    interpreter.patch()

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=10, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
# Threads that wait for a core held by another worker make small ops ten times slower. Subprocesses get the variable.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The offline compiles take minutes each, so one that started late would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name != "test_offline.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE == "cpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_earlier_shortcuts():
    """Tests patch how kernels are chosen, which a shortcut would not notice."""
    forget_shortcuts()


@pytest.fixture(params=["torch", "triton"])
def backend(request):
    with plait.use_backend(request.param):
        yield request.param


@pytest.fixture
def unchecked_kernels(monkeypatch):
    """Bad indices reach the Triton kernels, as they do on a GPU without PLAIT_CHECK."""
    monkeypatch.setattr("plait.core.op.reads_values", lambda device: False)
    with plait.use_backend("triton"):
        yield
