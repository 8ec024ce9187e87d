"""Which backend a call gets, and what happens when Triton cannot run it."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import plait
from plait import reference
from plait.core.backend import is_batch_invariant, why_not_hopper
from plait.core.op import record_choices
from plait.core.portable import launch
from plait.delta import ops
from tests.delta.cases import SMALL, SQUARE, check, prefill_case
from tests.support import DEVICE, ON_HOPPER, assert_close, randn

DEFAULT = "triton" if DEVICE == "cuda" else "torch"


@pytest.fixture(autouse=True)
def nothing_forced(monkeypatch):
    monkeypatch.delenv("PLAIT_BACKEND", raising=False)


def checked_choice(dim=32, device=DEVICE):
    x, z, weight = (randn(*shape, dim).to(device) for shape in ((3, 2), (3, 2), ()))
    with record_choices() as choices:
        out = plait.gated_norm(x, z, weight)
    assert out.device == x.device
    assert_close(out, reference.gated_norm(x, z, weight))
    (choice,) = choices
    return choice


def python(code, **settings):
    process = subprocess.run([sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process


def test_the_first_backend_that_fits_runs():
    choice = checked_choice()
    assert choice.backend == DEFAULT
    assert "no Hopper kernel" in choice.passed_over["hopper"]


def prefill_choice(heads=SQUARE, dtype=torch.bfloat16):
    with record_choices() as choices:
        check(plait.delta_prefill, prefill_case("gdn", [9], heads=heads, dtype=dtype))
    return choices[0]


def test_a_prefill_gets_hopper_where_it_fits():
    assert prefill_choice().backend == ("hopper" if ON_HOPPER else DEFAULT)
    assert prefill_choice(SMALL).backend == prefill_choice(SMALL, torch.float32).backend == DEFAULT


def test_forcing_hopper_never_gives_another_backend():
    with plait.use_backend("hopper"):
        with pytest.raises(plait.BackendError, match=r"no Hopper kernel; unless a backend is forced"):
            checked_choice()
        with pytest.raises(plait.BackendError, match="size 128" if ON_HOPPER else "Hopper GPU"):
            prefill_choice(SMALL)


@pytest.mark.parametrize(
    ("capability", "hip", "interpreted", "reason"),
    [
        ((9, 0), None, False, None),
        ((8, 9), None, False, "Card is not a Hopper GPU"),
        ((10, 0), None, False, "Card is not a Hopper GPU"),
        ((9, 0), "7.0", False, "Card is not a Hopper GPU"),  # AMD's gfx90a reports the same capability
        ((9, 0), None, True, "interpreter cannot run Gluon"),
    ],
)
def test_which_devices_have_hopper(capability, hip, interpreted, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Card")
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(launch, "INTERPRETED", interpreted)
    monkeypatch.setattr("plait.core.backend.why_not_triton", lambda device: None)
    monkeypatch.setattr("plait.core.backend.importlib", mock.Mock())
    found = why_not_hopper.__wrapped__(torch.device("cuda", 0))
    assert found is None if reason is None else reason in found


def test_a_kernel_that_does_not_import_is_passed_over(monkeypatch):
    monkeypatch.setattr("plait.core.op.why_not_hopper", lambda device: None)
    monkeypatch.setitem(sys.modules, "plait.delta.hopper.prefill", None)
    monkeypatch.setitem(vars(ops._PREFILL), "_hopper", type(ops._PREFILL)._hopper.func(ops._PREFILL))
    choice = prefill_choice(SMALL)
    assert choice.backend == DEFAULT
    assert "does not fit this Triton's Gluon" in choice.passed_over["hopper"]


@pytest.mark.parametrize(("variable", "enabled"), [("", False), ("0", False), ("1", True)])
def test_batch_invariance_follows_the_variable_outside_its_context(variable, enabled, monkeypatch):
    monkeypatch.setenv("PLAIT_BATCH_INVARIANT", variable)
    with plait.batch_invariant(not enabled), ThreadPoolExecutor(1) as pool:
        assert is_batch_invariant() != enabled
        assert pool.submit(is_batch_invariant).result() == enabled
    assert is_batch_invariant() == enabled


@pytest.mark.parametrize(("variable", "context"), [("torch", "triton"), ("triton", "torch")])
def test_the_context_overrides_the_variable_while_it_lasts(variable, context, monkeypatch):
    monkeypatch.setenv("PLAIT_BACKEND", variable)
    with plait.use_backend(context):
        assert checked_choice().backend == context
    assert checked_choice().backend == variable


def test_a_forced_backend_belongs_to_its_thread():
    with plait.use_backend("hopper"), ThreadPoolExecutor(4) as pool:
        assert {choice.backend for choice in pool.map(checked_choice, [32, 64, 32, 64])} == {DEFAULT}


def test_an_unknown_backend_is_named(monkeypatch):
    with pytest.raises(plait.BackendError, match="use_backend names the backend 'cuda'"), plait.use_backend("cuda"):
        pass
    monkeypatch.setenv("PLAIT_BACKEND", "cuda")
    with pytest.raises(plait.BackendError, match="PLAIT_BACKEND names the backend 'cuda'"):
        checked_choice()


def test_a_forced_backend_says_why_it_cannot_run():
    with plait.use_backend("triton"), pytest.raises(plait.BackendError, match="the row size 70000 is above"):
        checked_choice(70000)


@pytest.mark.gpu
def test_falling_to_torch_warns_once():
    with pytest.warns(plait.FallbackWarning, match="the row size 70001 is above") as warnings:
        assert checked_choice(70001).backend == checked_choice(70001).backend == "torch"
    assert len(warnings) == 1


def test_importing_plait_loads_nothing_optional():
    loaded = python("import sys, torch; before = set(sys.modules); import plait; print(*set(sys.modules) - before)")
    assert "plait.delta.ops" in loaded.stdout.split()
    assert not {"triton", "typer", "rich", "matplotlib", "transformers"} & set(loaded.stdout.split())


_NORM_OF_ONES = f"""
import torch, plait
x = torch.ones(1, 1, 8, device={DEVICE!r})
print(plait.gated_norm(x, x, x[0, 0]).mean().item())
"""
_SILU_OF_ONE = pytest.approx(0.731058, rel=1e-4)


def test_without_triton_torch_runs():
    process = python("import sys; sys.modules['triton'] = None" + _NORM_OF_ONES)
    assert float(process.stdout) == _SILU_OF_ONE
    assert ("Triton does not import" in process.stderr) == (DEVICE == "cuda")


@pytest.mark.gpu
def test_without_a_compiler_torch_runs_and_says_why(tmp_path):
    process = python(_NORM_OF_ONES, CC=str(tmp_path / "missing"), TRITON_CACHE_DIR=str(tmp_path))
    assert float(process.stdout) == _SILU_OF_ONE
    assert "FallbackWarning" in process.stderr
    assert "needs a C compiler" in process.stderr


def test_a_failure_to_compile_is_a_reason_and_not_an_exception(monkeypatch):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setattr(torch.cuda, "device", mock.MagicMock())
    monkeypatch.setattr(launch, "_probe_kernel", mock.Mock(**{"warmup.side_effect": FileNotFoundError("gcc")}))
    assert "FileNotFoundError: gcc" in launch.probe(torch.device("cuda", 0))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_call_runs_on_its_tensors_device():
    with torch.cuda.device(0):
        assert checked_choice(device="cuda:1").backend == "triton"
        assert torch.cuda.current_device() == 0


def test_a_kernel_is_launched_with_its_tensors_device_current(monkeypatch):
    """The same rule, for machines with fewer GPUs."""
    spy = mock.MagicMock()
    monkeypatch.setattr(torch.cuda, "device", spy.device)
    monkeypatch.setattr(launch, "describe", lambda device: launch.Gpu(1, 1, 80, False))
    launch.run(spy.kernel, (1,), torch.device("cuda", 1))
    assert spy.device.call_args == mock.call(1)
    steps = [name.rsplit(".", 1)[-1] for name, _, _ in spy.mock_calls]
    assert steps == ["device", "__enter__", "__getitem__", "__getitem__()", "__exit__"]
