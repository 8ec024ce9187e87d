from dataclasses import replace

import pytest
import torch

import plait
from plait.bench import FAMILIES, WrongResult, cases
from plait.bench.card import KNOWN_CARDS
from plait.bench.families import CASES, AttentionCase, DecodeCase, PagedDecodeCase, PrefillCase
from plait.bench.recorded import recorded_times
from plait.bench.results import Row
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("torch_backend")

PREFILL = PrefillCase("gdn", 4, 8, (300,), dim=32)
REPLAY = DecodeCase("kda", 2, 2, 1, torch.float32, ring=16, dim=32)


def spoiled(work, spoil):
    def step(layer):
        result = work.step(layer)
        spoil(result, layer)
        return result

    return replace(work, step=step)


def output(result):
    return result[0] if isinstance(result, tuple) else result


def test_plait_passes_even_after_runs_have_changed_its_inputs(case):
    work = case.build(device=DEVICE)
    work.run()
    assert 1e-4 < work.check() < 1e-2  # bf16 outputs cannot be exact


@pytest.mark.parametrize("factor", [1.03, float("nan")])
def test_a_wrong_output_is_refused(case, factor):
    with pytest.raises(WrongResult):
        spoiled(case.build(device=DEVICE), lambda result, layer: output(result).mul_(factor)).check()


@pytest.mark.parametrize(
    ("case", "spoil", "message"),
    [
        (PREFILL, lambda x, result, layer: result[0][:, -1].mul_(0.9), "the end"),
        (PREFILL, lambda x, result, layer: result[0][:, 200].zero_(), "the output"),
        (PREFILL, lambda x, result, layer: result[1].copy_(result[1].mT.clone()), "the final state"),
        (PREFILL, lambda x, result, layer: result[0][0, 9, 2].fill_(torch.nan), "NaN"),  # in a head outside the sample
        (REPLAY, lambda x, result, layer: x.pool(layer).mul_(0.9), "the state"),
        (REPLAY, lambda x, result, layer: x.ring(layer).k[:, :, 8].zero_(), "the ring's k"),
        (AttentionCase(4, 2, 32, 32, 2, 70, True), lambda x, result, layer: result[-1, -1, -1].zero_(), "the end"),
    ],
)
def test_a_local_fault_is_found_and_named(case, spoil, message):
    work = case.build(device=DEVICE)
    with pytest.raises(WrongResult, match=message):
        spoiled(work, lambda result, layer: spoil(work.inputs, result, layer)).check()


def test_prefill_is_held_to_the_reference_and_not_only_to_the_torch_backend(monkeypatch):
    right = plait.delta_prefill
    monkeypatch.setattr(plait, "delta_prefill", lambda *tensors, **options: right(*tensors, **options) * 1.1)
    with pytest.raises(WrongResult, match="the start"):
        PrefillCase("kda", 1, 1, (20,), dim=32).build(device=DEVICE).check()


def test_a_run_steps_every_layers_own_pool():
    work = DecodeCase("gdn", 1, 1, 2, torch.float32, dim=32).build(device=DEVICE)
    before = [pool.clone() for pool in work.inputs.pools]
    work.run()
    assert [not torch.equal(*pair) for pair in zip(before, work.inputs.pools, strict=True)] == [True] * 16


def test_paged_decode_reads_shuffled_pages_of_16(monkeypatch):
    monkeypatch.setattr(plait, "paged_attention", lambda q, k_cache, v_cache, table, lengths: (k_cache, table))
    k_cache, table = PagedDecodeCase(4, 2, 32, 32, 3, 64).build(device=DEVICE).step(0)
    pages = table.flatten().tolist()
    assert k_cache.shape[1] == 16
    assert pages != sorted(pages) == list(range(12))


@pytest.mark.parametrize(
    ("family", "floors"),
    [
        ("gdn-prefill", [54, 54, 55, 108, 54, 4]),
        ("kda-prefill", [79, 84, 86, 238, 59, 6]),
        ("decode", [1.5, 7.8, 62.6, 250, 31.3, 125] * 2),
        ("residual", [1.5, 1.5, 1.5, 1.5, 1.5, 2.1, 41, 82, 137]),
        ("paged-decode", [16, 125]),
    ],
)
def test_floors_on_an_h200(family, floors):
    found = [KNOWN_CARDS[0].floor_us(case.nbytes, case.flops) for case in cases(family)]
    assert found == pytest.approx(floors, rel=0.025)


def test_replay_moves_81_kib_for_each_fp32_head():
    assert cases("replay")[0].nbytes / 32 / 1024 == pytest.approx(81, abs=0.5)


def test_every_case_has_its_own_name_and_a_recorded_peer():
    assert len({(case.family, case.name) for case in CASES}) == len(CASES)
    assert [len(cases(family)) for family in FAMILIES] == [6, 6, 12, 6, 9, 12, 2]
    for case in CASES:
        assert recorded_times("NVIDIA H200", Row(case.family, case.name, case.nbytes, case.flops, 0))


def test_an_unknown_family_is_named():
    with pytest.raises(ValueError, match=r"'gdn'.*gdn-prefill"):
        cases("gdn")
