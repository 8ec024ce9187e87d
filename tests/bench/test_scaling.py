"""The scaling projection, on tiny models and with a clock that stands still."""

import pickle
from unittest import mock

import pytest
import torch
import typer
from typer.testing import CliRunner

from plait.bench import WrongResult
from plait.bench.scaling import command, measure, mixers, tables
from plait.bench.scaling.measure import Measured
from plait.bench.scaling.setting import CLUSTERS, MODELS, TOKENS, Cluster, Model, Setting
from plait.distributed.ring.plan import plan_ring
from plait.distributed.ring.runs import Mask
from plait.distributed.sharding import Sharding
from tests.support import DEVICE

GDN = Model("Tiny GDN", 3, "gdn", 1, 2, "bounded", 1, (4, 2, 32, 32), dim=16)
KDA = Model("Tiny KDA", 6, "kda", 4, 4, "unbounded", 2, (2, 2, 48, 32), dim=16)
FOUR = Cluster(4, gigabytes_per_s=1, round_us=1000)

app = typer.Typer()
app.command()(command.scaling)
pytestmark = pytest.mark.usefixtures("torch_backend")


def tiny(model=GDN):
    return Setting(model, FOUR, 64, DEVICE)


@pytest.fixture
def small_run(monkeypatch):
    def submit(*job):
        function, *arguments = pickle.loads(pickle.dumps(job))
        function(*arguments)

    pool = mock.MagicMock()
    pool.return_value.__enter__.return_value.submit = submit
    monkeypatch.setattr(measure, "ProcessPoolExecutor", pool)
    monkeypatch.setattr(measure, "time_ms", lambda run, device: [run(), 2.0][1])
    monkeypatch.setattr(command, "_gpu", lambda: (DEVICE, "test card"))
    monkeypatch.setattr(command, "MODELS", [GDN, KDA])
    monkeypatch.setattr(command, "CLUSTERS", [FOUR, Cluster(3, 1000, 0)])
    monkeypatch.setattr(command, "TOKENS", 48)


def test_the_command_prints_three_tables(small_run):
    result = CliRunner().invoke(app, [])
    assert result.exit_code == 0, result.output
    projected, measured, counted = result.stdout.split("### ")[1:]
    assert projected.startswith("Projected, not measured")
    assert measured.startswith("Measured on one test card")
    assert all(table.count("| Tiny GDN") == table.count("| Tiny KDA") == 2 for table in (projected, measured, counted))
    last = [cell.strip() for cell in projected.strip().splitlines()[-1].split("|")]
    assert last[1:] == ["Tiny KDA", "3", "1000 GB/s, 0 us", "6", "8", "2 + 6", "0.06", "0.0%", ""]


def test_a_wrong_result_is_left_out_and_makes_the_exit_non_zero(small_run, monkeypatch):
    monkeypatch.setattr(command, "compile_together", lambda settings: None)
    monkeypatch.setattr("plait.distributed.delta.stages._correct", lambda call: None)
    result = CliRunner().invoke(app, ["--match", "GDN"])
    assert (result.exit_code, result.stdout) == (1, "")
    assert "Tiny GDN on 4 GPUs, delta failed: WrongResult: piece 2 has a relative error" in result.stderr
    assert "Tiny GDN on 4 GPUs, conv: convolution 2 ms; error " in result.stderr
    assert "attention on torch, merge_attention on torch" in result.stderr


@pytest.mark.parametrize(("arguments", "message"), [([], "timing needs a GPU"), (["--match", "K4"], "no model has")])
def test_refusals(monkeypatch, arguments, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert message in result.stderr


def test_the_ring_and_the_convolution_are_checked_too(monkeypatch):
    monkeypatch.setattr(mixers.Accumulator, "add", lambda *arguments: None)
    monkeypatch.setattr(mixers.conv, "outgoing", lambda plan, x: x[0, : sum(plan.sent_splits)])
    for mixer in ("ring", "conv"):
        with pytest.raises(WrongResult):
            measure.measure(mixer, tiny())


def test_the_timed_steps_are_those_of_the_ring():
    setting = tiny()
    sharding = mock.Mock(Sharding, pieces=setting.pieces, rank=setting.middle, _cache={})
    steps = plan_ring(sharding, Mask(right=0), True, torch.device(DEVICE)).steps
    own, earlier, later = ([part.args[0]] for part in mixers.ring(setting).parts.values())
    assert [step.launches for step in steps] == [own, earlier, earlier, later]


def test_bytes_follow_the_formulas():
    state, token = 4 * KDA.value_heads * KDA.dim**2, 2 * 3 * KDA.value_heads * KDA.dim
    delta, conv = mixers.delta_rule(tiny(KDA)), mixers.convolution(tiny(KDA))
    # Two pieces' B and M go out, and two states and the final one come back, less a rank's own quarter.
    assert delta.rounds == [4 * state * 3 // 4, 3 * state * 3 // 4]
    assert delta.sent == (4 + 3) * state * 3 // 4 - state // 2  # the first and last ranks get one state, not two
    assert conv.sent == 3 * token * (1 + 3)  # rank 0 has the end


def test_a_ring_step_hides_its_transfer_or_waits_for_it():
    ring = Measured({"own": 5.0, "earlier": 2.0, "later": 1.0}, 0, 0, rounds=[2_000_000] * 3)  # of 3 ms
    assert tables.attention_layer(tiny(), ring) == (5 + 3 + 3 + 1, 2)
    delta = Measured({"passes": 4.0, "fold": 2.0, "correction": 1.0, "unsharded": 99.0}, 0, 0, [10**6, 0])
    assert tables.linear_layer(tiny(), delta, Measured({"convolution": 8.0}, 0, 0, [0])) == (15 + 4, 4)


@pytest.mark.parametrize(("each_ms", "runs"), [(200, 1), (40, 2 + 4), (0.5, 2 + 100)])
def test_short_work_is_repeated(monkeypatch, each_ms, runs):
    run = mock.Mock()
    monkeypatch.setattr(measure, "time", mock.Mock(perf_counter=lambda: run.call_count * each_ms / 1e3))
    assert measure.time_ms(run, DEVICE) == pytest.approx(each_ms)
    assert run.call_count == runs


def test_the_real_shards_have_two_equal_halves():
    for setting in (Setting(MODELS[0], cluster, TOKENS, DEVICE) for cluster in CLUSTERS):
        assert [piece.size for piece in setting.pieces[setting.middle]] == [setting.shard // 2] * 2
