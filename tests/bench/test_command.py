import functools
from pathlib import Path
from unittest import mock

import pytest
import torch
import typer
from typer.testing import CliRunner

import plait
from plait.bench import FAMILIES, suite
from plait.bench.model import generation
from plait.cli.bench import bench
from tests.support import DEVICE

app = typer.Typer()
app.command()(bench)


@pytest.fixture(autouse=True)
def in_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def made_up_generation(contender, device, compiled):
    return generation.Generation(*((100, 50) if contender == "plait" else (300, 25)), 0.01, stock_uses_fla=True)


@pytest.fixture
def small_run(monkeypatch, small_cases, small_passes, card, timed, torch_backend):
    monkeypatch.setattr(suite, "has_gpu", lambda: True)
    monkeypatch.setattr(suite, "run_suite", functools.partial(suite.run_suite, device=DEVICE))
    monkeypatch.setattr(suite, "current_card", lambda: card)
    monkeypatch.setattr("plait.bench.model.configs.MODELS", {})
    monkeypatch.setattr(generation, "measure", made_up_generation)
    monkeypatch.setattr("plait.bench.catalogue.BENCHMARKS", [*small_cases, *small_passes])


def run(line):
    return CliRunner().invoke(app, line.split())


def test_a_run_prints_saves_and_plots_and_show_repeats_it(small_run):
    first = run("--peers fa2 --json out/r.json")
    assert first.exit_code == 0, first.output
    assert all(f"### {family}\n" in first.stdout for family in FAMILIES)
    assert Path("out/r.png").read_bytes().startswith(b"\x89PNG")
    again = run("--show out/r.json --plot again.svg")
    assert (again.exit_code, again.stdout) == (0, first.stdout)
    assert "<svg" in Path("again.svg").read_text()


def test_families_and_match_choose_the_cases(small_run, timed):
    assert run("decode replay --match kda --peers none").exit_code == 0
    assert [(work.case.family, work.case.rule) for work in timed] == [("decode", "kda"), ("replay", "kda")]


def test_each_match_adds_its_cases(small_run, timed):
    assert run("kda-prefill residual --match strong --match nvb --peers none").exit_code == 0
    assert [work.case.name for work in timed] == ["4 mixed unbounded strong", "T5 nvb4"]


def test_a_peer_can_run_alone_and_be_merged_later(small_run, timed):
    assert run("paged-decode --peers fa2 --peers-only --json peer.json").exit_code == 0
    assert len(timed) == 1
    assert run("paged-decode --peers none --json own.json").exit_code == 0
    assert "1.00x" in run("--show own.json peer.json --summary").stdout


def test_a_wrong_result_makes_the_exit_non_zero(small_run, monkeypatch):
    monkeypatch.setattr(plait, "attn_residual", lambda prefix, *rest, **options: prefix)
    result = run("residual paged-decode --peers none")
    assert result.exit_code == 1
    assert "plait wrong: the output has a relative error" in result.stdout
    assert "### paged-decode" in result.stdout


def test_generation_is_reported_beside_the_passes(small_run):
    result = run("model --peers none")
    assert "GDN prefill" in result.stdout
    assert "| stock with FLA | 300 | 3.00x | 25.0 | 2.00x | 1.0e-02 |" in " ".join(result.stdout.split())
    assert "compiled" not in result.stdout


def test_wrong_logits_make_the_exit_non_zero(small_run, monkeypatch):
    monkeypatch.setattr(generation, "measure", mock.Mock(side_effect=generation.WrongLogits("far off")))
    result = run("model-compiled --match plait")
    assert result.exit_code == 1
    assert "- plait, compiled wrong: WrongLogits: far off" in result.stdout


def test_a_path_that_cannot_be_written_stops_the_run_before_it_starts(small_run, timed):
    Path("file").touch()
    result = run("residual --json file/r.json")
    assert (result.exit_code, timed) == (2, [])
    assert "cannot write the results" in result.output


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("decode", "timing needs a GPU"),
        ("gdn", "no family 'gdn': use one of gdn-prefill"),
        ("--peers sglang,flash", "no peer 'flash'"),
        ("decode --match B7", "has 'B7' in its name"),
        ("decode --match B8 --match B7", "has 'B7' in its name"),
        ("decode --peers fa2 --peers-only", "leaves nothing to time"),
        ("--plot a.txt", "must end in .png"),
        ("--show", "needs a file"),
        ("--show absent.json", "cannot read absent.json"),
        ("--show a.json --peers fa2", "drop --peers"),
    ],
)
def test_refusals_write_nothing(monkeypatch, line, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    result = run(line)
    assert result.exit_code == 2
    assert message in result.output
    assert not list(Path().iterdir())
