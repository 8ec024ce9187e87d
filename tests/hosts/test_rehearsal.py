import json
from dataclasses import replace

import pytest

import plait
from plait.hosts.transformers.rehearsal import rehearse
from plait.startup.model import Linear, Model
from tests.processes import python
from tests.startup.tasks import SERVING


@pytest.mark.parametrize(
    ("target", "models"),
    [("sm90", ["qwen3_5_text", "kimi_linear"]), pytest.param("gpu", ["qwen3_5_text"], marks=pytest.mark.gpu)],
)
def test_generate_compiles_nothing_after_a_warm_up(target, models):
    settings = {} if target == "gpu" else {"CUDA_VISIBLE_DEVICES": ""}
    done = python("-m", "tests.hosts.warmed", target, "16", *models, **settings)
    reports = json.loads(done.stdout)
    assert {name: report["late"] for name, report in reports.items()} == {name: [] for name in models}
    assert all(report["kernels"] > 10 for report in reports.values())


def test_options_of_other_hosts_are_refused():
    with pytest.raises(plait.InputError, match="ring and drafts do not apply"):
        rehearse(Model(None, None), replace(SERVING, ring=16))


def test_a_hybrid_that_enable_does_not_know_is_named():
    with pytest.raises(plait.InputError, match="no linear layers of Transformers' 'kimi_k3' models"):
        rehearse(Model(Linear(1, "kda", 2, 2), None, config={"model_type": "kimi_k3"}), SERVING)
