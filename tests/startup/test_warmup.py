import json
import sys

import pytest

import plait
from plait.bench.model.configs import QWEN_35B
from plait.cli import main
from tests.processes import python
from tests.startup.serving import CASES


def check_nothing_is_late(done):
    print(done.stdout)
    for case, report in json.loads(done.stdout).items():
        assert report["kernels"] > 10, case
        assert report["late"] == [], case


@pytest.mark.parametrize("target", ["sm90", "sm80"])
def test_random_batches_after_warm_up_would_compile_nothing(target):
    check_nothing_is_late(python("-m", "tests.startup.serving", target, "250", *CASES))


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_random_batches_after_warm_up_compile_nothing(case):
    check_nothing_is_late(python("-m", "tests.startup.serving", "gpu", "1000", case))


@pytest.mark.gpu
def test_on_an_untested_triton_warm_up_also_runs_the_trials():
    program = (
        "import json, warnings, plait.core.trial; plait.core.trial.TESTED_TRITON = ();"
        "warnings.simplefilter('error', plait.FallbackWarning); from tests.startup.serving import serve;"
        "print(json.dumps({'qwen': serve('qwen', 200, 'cuda')}))"
    )
    check_nothing_is_late(python("-c", program))


def test_children_compile_what_is_not_cached_and_one_that_dies_loses_nothing(tmp_path):
    done = python("-m", "tests.startup.forking", TRITON_CACHE_DIR=str(tmp_path))
    assert json.loads(done.stdout) == [[3, 3, 0], [3, 0, 0], [2, 1, 1]]
    assert "Compiling kernels" in done.stderr
    assert "3/3" in done.stderr


def test_importing_plait_loads_nothing_but_itself_and_touches_no_gpu():
    program = (
        "import sys, torch; before = set(sys.modules); import plait;"
        "print(torch.cuda.is_initialized(), *{name.split('.')[0] for name in set(sys.modules) - before})"
    )
    started, *packages = python("-c", program).stdout.split()
    assert started == "False"
    assert set(packages) - sys.stdlib_module_names == {"plait"}


def test_without_kernels_the_function_returns_and_the_command_says_so(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("PLAIT_BACKEND", "torch")
    assert plait.warmup(QWEN_35B).kernels == 0
    (tmp_path / "config.json").write_text(json.dumps(QWEN_35B))
    assert main(["warmup", str(tmp_path), "--tp", "2"]) == 1
    assert "nothing was compiled" in capsys.readouterr().err
