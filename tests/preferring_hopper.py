"""For a conftest to import, so that its tests run on `hopper` too.

It is preferred and not forced, since tests also call ops and sizes that have no Hopper kernel. A test in which no call
ran there is reported as skipped. A family's `test_hopper.py` forces it, and so pins down what it must take.
"""

import contextlib

import pytest

import plait
from plait.core.op import record_choices
from tests.support import ON_HOPPER

_HOPPER = ["hopper"] if ON_HOPPER else []
_CHOICES = pytest.StashKey()


@contextlib.contextmanager
def _running_on(request, monkeypatch):
    if request.param != "hopper":
        with plait.use_backend(request.param):
            yield request.param
        return
    if not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delenv("PLAIT_BACKEND", raising=False)
    with record_choices() as request.node.stash[_CHOICES]:
        yield request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    result = yield
    if _CHOICES in item.stash and not any(choice.backend == "hopper" for choice in item.stash[_CHOICES]):
        pytest.skip("no call fits a Hopper kernel")
    return result


@pytest.fixture(params=["torch", "triton", *_HOPPER])
def backend(request, monkeypatch):
    with _running_on(request, monkeypatch) as name:
        yield name


@pytest.fixture(params=["triton", *_HOPPER])
def kernels(request, monkeypatch):
    with _running_on(request, monkeypatch) as name:
        yield name


@pytest.fixture
def unchecked_kernels(kernels, monkeypatch):
    """Bad indices reach the kernels, as they do on a GPU without PLAIT_CHECK."""
    monkeypatch.setattr("plait.core.op.reads_values", lambda device: False)
