"""Runs the tests of the recurrence on `hopper` too, at its head size.

The fixtures that choose a backend all offer it. A test takes the offer if it or its module is marked `gluon_too`, whose
keywords list the values that a parameter may then have, and unless it is marked `no_gluon`. Neither mark says "hopper",
so that `-k hopper` selects only what runs there.
"""

import contextlib
from pathlib import Path

import pytest
import torch

import plait
from plait.core.op import record_choices
from tests.delta import cases
from tests.delta.cases import conv_case, decode_case, fused, norm_case, prefill_case, with_outputs, with_ring
from tests.support import HOPPER, ON_HOPPER

# A typical call of each op, for the promises that they all make.
TYPICAL = {
    "gdn prefill": (plait.delta_prefill, lambda: with_outputs(prefill_case("gdn", [70, 9]), [1, -1])),
    "kda prefill": (plait.delta_prefill, lambda: prefill_case("kda bounded", [70, 9])),
    "decode": (plait.delta_decode, lambda: decode_case("gdn softplus", 2)),
    "replay": (plait.delta_decode, lambda: with_ring(decode_case("kda bounded", 2), 4, [3, 1])),
    "fused": (plait.delta_decode, lambda: with_ring(fused(decode_case("kda bounded", 2)), 4, [1, 3])),
    "conv": (plait.causal_conv, lambda: conv_case([70, 9])),
    "norm": (plait.gated_norm, lambda: norm_case(5, 4, 40)),
}


@pytest.fixture(params=TYPICAL)
def typical(request):
    """An op and its arguments."""
    for chooser in {"backend", "kernels"} & set(request.fixturenames):
        request.getfixturevalue(chooser)  # it sets the head size
    op, build = TYPICAL[request.param]
    return op, build()


def pytest_configure(config):
    config.addinivalue_line("markers", "gluon_too(**values): also runs on the hopper backend")
    config.addinivalue_line("markers", "no_gluon: exempt from its module's gluon_too")


def _is_wanted(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    offered = any(isinstance(value, str) and value in HOPPER for value in parameters.values())
    if not offered or Path(__file__).parent not in item.path.parents:
        return True
    mark = item.get_closest_marker("gluon_too")
    if mark is None or item.get_closest_marker("no_gluon"):
        return False
    allowed = {"typical": ["gdn prefill", "kda prefill", "decode", "replay", "fused"]} | mark.kwargs
    return all(parameters[name] in values for name, values in allowed.items() if name in parameters)


def pytest_collection_modifyitems(items):
    items[:] = filter(_is_wanted, items)


@contextlib.contextmanager
def _running_on(name, monkeypatch):
    if name not in HOPPER:
        with plait.use_backend(name):
            yield name
        return
    if not ON_HOPPER:
        pytest.skip("needs a Hopper GPU")
    # Watched and not forced, since some tests also call ops that have no Hopper kernel.
    monkeypatch.delenv("PLAIT_BACKEND", raising=False)
    monkeypatch.setattr(cases, "USUAL", cases.SQUARE)
    if name == "hopper whole":
        monkeypatch.setattr("plait.delta.hopper.prefill.paired_entries", lambda *_: range(0))
        monkeypatch.setattr("plait.delta.hopper.decode.is_small", lambda *_, **__: False)
    with record_choices() as choices:
        yield "hopper"
    # Verify's kernel leaves packed and fp32 drafts to `triton`.
    watched = [
        choice for choice in choices if choice.op in ("delta_prefill", "delta_decode", "delta_commit", "replay_flush")
    ]
    assert not {choice.passed_over["hopper"] for choice in watched if choice.passed_over}
    assert any(choice.backend == "hopper" for choice in choices), "no call ran on hopper"


@pytest.fixture(params=["torch", "triton", *HOPPER])
def backend(request, monkeypatch):
    with _running_on(request.param, monkeypatch) as name:
        yield name


@pytest.fixture(params=["triton", *HOPPER])
def kernels(request, monkeypatch):
    monkeypatch.delenv("PLAIT_CHECK", raising=False)
    with _running_on(request.param, monkeypatch) as name:
        yield name


@pytest.fixture
def unchecked_kernels(kernels, monkeypatch):
    """Bad indices reach the kernels, as they do on a GPU without PLAIT_CHECK."""
    monkeypatch.setattr("plait.core.op.reads_values", lambda device: False)


@pytest.fixture(
    params=["torch", pytest.param("triton", marks=pytest.mark.gpu), "hopper"],
    ids=["small", "full-triton", "full-hopper"],
)
def full(request, monkeypatch):
    """Whether a test of limits runs at its real size."""
    with _running_on(request.param, monkeypatch):
        yield request.param != "torch"
    torch.cuda.empty_cache()
