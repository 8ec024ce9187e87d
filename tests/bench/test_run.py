import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import plait
from plait.bench import time_graph
from plait.bench.card import measure_card
from plait.bench.compile_time import time_compile
from plait.bench.families import AttentionCase, DecodeCase, HostCase, PrefillCase, ResidualCase
from plait.bench.model.configs import QWEN_35B, Rank
from plait.bench.peers import PEERS, Peer, sglang_loader
from plait.bench.results import load
from plait.bench.runner import measure, plan, run_jobs
from plait.bench.suite import run_suite
from plait.bench.timing import CaptureError
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("torch_backend")

RESIDUAL = ResidualCase(5, 4, hidden=96)
ATTENTION = AttentionCase(4, 2, 32, 32, 2, 70, causal=True)


@dataclass(frozen=True)
class CrashingCase(ResidualCase):
    def inputs(self, device):
        os._exit(1)


@pytest.fixture
def uncapturable(monkeypatch):
    def refuse(run):
        raise CaptureError("cannot be captured")

    monkeypatch.setattr("plait.bench.timing.time_graph", refuse)
    monkeypatch.setattr("plait.bench.timing.time_eager", lambda run: 7.0)


def test_the_time_is_for_one_layer(timed):
    result = measure(RESIDUAL, "plait", DEVICE)
    assert (result.status, result.us, result.backend) == ("ok", 32 / 16, "torch")


def test_a_host_case_is_timed_by_the_hosts_clock(timed):
    assert measure(HostCase(DecodeCase("gdn", 1, 1, 1, torch.float32, dim=32)), "plait", DEVICE).us == 320 / 16


def test_a_wrong_result_is_not_timed(timed, monkeypatch):
    right = plait.attn_residual
    monkeypatch.setattr(plait, "attn_residual", lambda *tensors, **options: right(*tensors, **options) * 1.5)
    result = measure(RESIDUAL, "plait", DEVICE)
    assert (result.status, result.us, timed) == ("wrong", None, [])
    assert result.error == pytest.approx(0.5, abs=0.01)


def test_only_a_peer_may_be_timed_without_a_graph(uncapturable):
    peer, own = measure(ATTENTION, "fa2", DEVICE), measure(ATTENTION, "plait", DEVICE)
    assert (peer.status, peer.us, peer.graph) == ("ok", 7.0, False)
    assert (own.status, own.us) == ("failed", None)


def test_jobs_go_on_after_a_spoiled_process_and_a_crash(uncapturable, monkeypatch, pytestconfig):
    monkeypatch.syspath_prepend(pytestconfig.rootpath)
    jobs = [(ATTENTION, "fa2"), (CrashingCase(1, 1), "plait"), (ATTENTION, "fa2")]
    _, crashed, last = run_jobs(jobs, DEVICE)
    assert (crashed.status, crashed.message) == ("failed", "its process crashed")
    assert last.error < 1e-2


def test_peers_get_only_the_cases_that_they_have_kernels_for(small_cases):
    jobs = plan(small_cases, ["helion", "fa2"])
    assert [name for _, name in jobs] == ["plait"] * len(small_cases) + ["helion"] * 4 + ["fa2"] * 6


def test_sglang_verifies_only_without_a_ring(small_cases):
    jobs = plan([case for case in small_cases if case.family == "verify"], ["sglang"], with_plait=False)
    assert [case.bare.ring for case, _ in jobs] == [0]


@pytest.mark.parametrize(
    ("capability", "answers"), [((8, 0), (False, False)), ((9, 0), (True, True)), ((10, 3), (True, False))]
)
def test_sglang_is_told_the_truth_about_the_gpu(monkeypatch, capability, answers):
    monkeypatch.setattr(sglang_loader, "_capability", lambda: capability)
    runtime = sglang_loader._Hollow("sglang.srt.utils")
    assert (runtime.is_arch_support_pdl(), runtime.is_sm90_supported()) == answers


def test_every_adapter_exists():
    assert all(callable(peer.adapter(family)) for peer in PEERS.values() for family in peer.adapters)


@pytest.mark.parametrize(("gate", "bound", "safe"), [("bounded", -5, True), ("unbounded", None, False)])
def test_fla_is_promised_a_safe_gate_only_with_a_bound(monkeypatch, gate, bound, safe):
    ops = SimpleNamespace(chunk_kda=lambda *tensors, **keywords: keywords)
    monkeypatch.setattr("plait.bench.peers.fla._ops", lambda name: ops)
    keywords = PrefillCase("kda", 1, 1, (4,), dim=32, gate=gate).build("fla", DEVICE).step(0)
    assert (keywords["lower_bound"], keywords["safe_gate"]) == (bound, safe)


def test_missing_and_failing_peers_are_reported_and_the_run_goes_on(timed, card, monkeypatch, tmp_path):
    monkeypatch.setattr("plait.bench.suite.current_card", lambda: card)
    monkeypatch.setitem(PEERS, "absent", Peer({"no_such_package": "no-such"}, {"attention": "softmax.fa2"}))
    monkeypatch.setitem(PEERS, "broken", Peer({}, {"attention": "softmax.no_such_function"}))
    results = run_suite([ATTENTION], {}, ["absent", "broken", "fa2"], tmp_path / "r.json", DEVICE)
    statuses = {name: result.status for name, result in results.rows[0].contenders.items()}
    assert statuses == {"plait": "ok", "broken": "failed", "fa2": "ok"}
    assert (results.missing, results.plait_failures()) == ({"absent": "needs no-such"}, 0)
    assert load([tmp_path / "r.json"]) == results


def test_an_interrupted_run_keeps_what_it_has(card, monkeypatch, tmp_path):
    def clock(run):
        if run.__self__.case == ATTENTION:
            raise KeyboardInterrupt
        return 32.0

    monkeypatch.setattr("plait.bench.suite.current_card", lambda: card)
    monkeypatch.setattr("plait.bench.timing.time_graph", clock)
    with pytest.raises(KeyboardInterrupt):
        run_suite([RESIDUAL, ATTENTION], {}, [], tmp_path / "r.json", DEVICE)
    saved = json.loads((tmp_path / "r.json").read_text())
    assert (saved["format"], saved["card"]["name"]) == (1, "Test card")
    assert torch.__version__.startswith(saved["versions"]["torch"])
    assert [row["contenders"]["plait"]["us"] for row in saved["rows"]] == [2.0]


def test_sglang_kernels_load_without_the_runtime(tmp_path):
    files = {
        "__init__.py": "raise SystemExit('the runtime was imported')",
        "srt/utils/__init__.py": "raise SystemExit('the runtime was imported')",
        "srt/layers/attn_residual.py": "from sglang.srt.utils import is_npu\nanswer = is_npu()",
        "kernels/ops/attention/fla/utils.py": "from sglang.srt.utils.common import torch_release",
    }
    for name, text in files.items():
        (tmp_path / "sglang" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sglang" / name).write_text(text)
    script = (
        f"import sys; sys.path[:0] = {[str(tmp_path), *sys.path]}; from plait.bench.peers.sglang_loader import *;"
        "print(load(RESIDUAL).answer, load(KERNELS + '.fla.utils').torch_release >= (2, 11))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False True\n"


def test_warm_up_is_timed_in_processes_of_its_own(monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath / "src"), prepend=os.pathsep)
    failed = time_compile(Rank(QWEN_35B, tp=3))
    assert (failed.status, failed.seconds) == ("failed", None)
    assert "tp is 3, which does not divide" in failed.message


def test_warm_up_is_timed_on_an_empty_cache_and_then_on_what_it_left(monkeypatch):
    found = []

    def warm_up(command, env, **options):
        cache = Path(env["TRITON_CACHE_DIR"])
        found.append(cache.exists())
        cache.mkdir(exist_ok=True)
        (cache / "kernel.cubin").touch()
        return SimpleNamespace(returncode=0)

    monkeypatch.setattr("subprocess.run", warm_up)
    done = time_compile(Rank(QWEN_35B))
    assert (found, done.status, done.kernels) == ([False, True], "ok", 1)


@pytest.mark.gpu
def test_the_graph_that_is_timed_does_the_work():
    count = torch.zeros(1, device=DEVICE)
    time_graph(lambda: count.add_(1))
    assert count.item() == 2 + 15


@pytest.mark.gpu
def test_scratch_is_what_a_step_frees_before_it_returns(timed, monkeypatch):
    right = plait.delta_prefill

    def wasteful(*tensors, **options):
        out = right(*tensors, **options)
        torch.empty(1 << 26, dtype=torch.uint8, device=DEVICE)
        return out

    monkeypatch.setattr(plait, "delta_prefill", wasteful)
    assert measure(PrefillCase("gdn", 1, 1, (20,), dim=32), "plait", DEVICE).scratch_bytes == 1 << 26


@pytest.mark.gpu
def test_a_card_outside_the_table_can_be_measured():
    card = measure_card()
    assert card.measured
    assert card.floor_us(1 << 30, 0) > card.floor_us(0, 0) > 0
