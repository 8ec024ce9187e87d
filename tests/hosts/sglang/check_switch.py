"""Loading, logging and the choices that hold for every route."""

import logging
from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import sglang
import torch
from sglang.kernels.ops.mamba import causal_conv1d_triton
from sglang.srt import plugins
from sglang.srt.batch_invariant_ops import batch_invariant_ops
from sglang.srt.layers.attention.linear.kernels.gdn_triton import TritonGDNKernel
from sglang.srt.plugins.hook_registry import HookRegistry

from plait.hosts.sglang import conv, install
from plait.hosts.sglang.route import Route
from plait.hosts.sglang.router import DECLINED, Router
from tests.hosts.sglang.comparing import on_plait
from tests.hosts.sglang.host import DTYPE, forced, the_router
from tests.support import DEVICE, randn


def convolve(width=4):
    pool = torch.zeros(2, 16, width - 1, dtype=DTYPE, device=DEVICE)
    return causal_conv1d_triton.causal_conv1d_update(randn(2, 16, dtype=DTYPE), pool, randn(16, width, dtype=DTYPE))


def messages(caplog, level):
    return [x.getMessage() for x in caplog.records if x.name == "plait.hosts.sglang" and x.levelno == level]


def test_sglangs_loader_has_applied_every_route():
    assert HookRegistry._patched == {route.target for route in install.ROUTES}
    assert {source.plugin_name for hooks in HookRegistry._hooks.values() for *_, source in hooks} == {"plait"}
    assert isinstance(vars(HookRegistry)["apply_hooks"], classmethod)


@pytest.fixture
def load(monkeypatch, caplog):
    """Loads the plugin again, with other routes, into an empty registry. Their targets are in `sglang.made_up`."""
    caplog.set_level(logging.INFO)
    targets = SimpleNamespace(double=lambda x: 2 * x, triple=lambda x, new=0: 3 * x, Class=int)
    monkeypatch.setattr(sglang, "made_up", targets, raising=False)
    monkeypatch.setattr(plugins, "_plugins_loaded", False)
    monkeypatch.setattr(HookRegistry, "_hooks", defaultdict(list))
    monkeypatch.setattr(HookRegistry, "_patched", set())

    def load(switch, *routes):
        monkeypatch.setenv("PLAIT_SGLANG", switch)
        monkeypatch.setattr(install, "ROUTES", routes)
        plugins.load_plugins()
        return targets

    return load


def made_up(name, **options):
    return Route(f"route {name}", f"sglang.made_up.{name}", lambda x: "plait", **options)


def test_it_logs_once_what_it_replaced(load, caplog):
    targets = load("force", made_up("double"))
    assert [targets.double(1), targets.double(2)] == ["plait"] * 2
    assert messages(caplog, logging.INFO) == ["plait runs these in SGLang 0.5.23: route double"]
    assert not messages(caplog, logging.WARNING) + messages(caplog, logging.ERROR)


@pytest.mark.parametrize(
    ("name", "problem"),
    [
        ("gone", "is missing (AttributeError"),
        ("triple", "has other parameters than plait knows (new)"),
        ("Class", "did not take its hook"),
    ],
)
def test_a_route_that_fails_is_an_error_and_the_others_run(name, problem, load, caplog):
    targets = load("force", made_up(name, any_parameters=name == "Class"), made_up("double"))
    (error,) = messages(caplog, logging.ERROR)
    assert error.startswith(f"plait could NOT hook route {name}: in SGLang 0.5.23, sglang.made_up.{name} {problem}")
    assert (targets.double(1), targets.triple(1)) == ("plait", 3)
    assert messages(caplog, logging.INFO) == ["plait runs these in SGLang 0.5.23: route double"]


def test_it_says_what_is_routed_only_in_part(load, caplog):
    load("force", made_up("double"), replace(made_up("gone"), name="route double")).double(1)
    assert messages(caplog, logging.INFO) == ["plait runs these in SGLang 0.5.23: route double (in part)"]


def test_a_route_goes_with_the_one_that_it_needs(load):
    gone = made_up("gone")
    assert load("force", gone, made_up("double", needs=gone)).double(1) == 2


def test_only_force_hooks_the_routes_that_add_launches(load):
    load("1", made_up("double", only_forced=True), made_up("triple", any_parameters=True))
    assert HookRegistry._patched == {"sglang.made_up.triple"}


def test_another_version_gets_a_warning(load, caplog, monkeypatch):
    monkeypatch.setattr(sglang, "__version__", "9.9")
    load("1")
    assert messages(caplog, logging.WARNING) == ["plait has been tested with SGLang 0.5.23, and not with 9.9"]


@pytest.mark.parametrize(("capability", "force", "runs"), [(9, False, True), (10, False, False), (10, True, True)])
def test_only_hopper_runs_without_force(capability, force, runs, caplog):
    router, route = Router(force), made_up("double")
    router._device = torch.device("cuda", capability)  # the answers are cached by device
    with (
        mock.patch.multiple(torch.cuda, get_device_capability=lambda _: (capability, 0), get_device_name=str),
        mock.patch.multiple("plait.core.portable.launch", probe=lambda device: None, INTERPRETED=False),
    ):
        assert [router.serve(route, 1), router.serve(route, 1)] == ["plait" if runs else DECLINED] * 2
    assert ["PLAIT_SGLANG=force" in line for line in messages(caplog, logging.WARNING)] == [True] * (not runs)


def test_an_untimed_call_goes_to_sglang_unless_forced(caplog):
    caplog.set_level(logging.INFO)
    on_plait(lambda: (convolve(3), convolve(3)))
    assert sum("leaves a call of decode convolution" in line for line in messages(caplog, logging.INFO)) == 1
    with forced():
        on_plait(lambda: convolve(3), "causal_conv")


def test_a_call_never_falls_to_the_torch_backend_on_a_gpu(caplog):
    """The Triton kernel keeps at most 64 inputs, and says so before it writes the pool."""
    router = Router(forced=True)
    vars(router).update(_device=torch.device("cuda"), _why_not_on_device=None)
    x, pool, weight = randn(1, 16), randn(1, 16, 69), randn(16, 70)
    before = pool.clone()
    assert on_plait(lambda: router.serve(conv.UPDATE, x, pool, weight)) is DECLINED
    assert torch.equal(pool, before)
    assert "above the kernel's 64" in messages(caplog, logging.WARNING)[0]


def test_a_failure_that_is_no_refusal_is_raised():
    """It may have come after a write, which SGLang's kernel would then repeat."""
    route = replace(conv.UPDATE, run=mock.Mock(side_effect=AssertionError("in a launch")))
    with forced(), pytest.raises(AssertionError, match="in a launch"):
        the_router().serve(route)


def test_deterministic_inference_keeps_sglangs_kernels(monkeypatch):
    on_plait(convolve, "causal_conv")
    assert TritonGDNKernel().supports_track_state_snapshot
    monkeypatch.setattr(batch_invariant_ops, "_batch_invariant_MODE", True)
    with forced():
        on_plait(convolve)
        assert not TritonGDNKernel().supports_track_state_snapshot


def test_torch_compile_traces_sglangs_function(load):
    double = load("force", made_up("double")).double
    assert torch.compile(lambda x: double(x), fullgraph=True, backend="eager")(torch.ones(())) == 2
