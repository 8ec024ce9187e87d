from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import softplus

import plait
from plait.bench import FAMILIES, WrongResult, cases
from plait.bench.card import KNOWN_CARDS
from plait.bench.catalogue import BENCHMARKS
from plait.bench.families import (
    BARE,
    BASELINES,
    CASES,
    PLAIN,
    WITHOUT_RING,
    AttentionCase,
    DecodeCase,
    PagedDecodeCase,
    PrefillCase,
    RaggedCase,
    StepCase,
    VerifyCase,
)
from plait.bench.recorded import recorded_times
from plait.bench.results import Row
from plait.reference import delta as reference
from tests.support import DEVICE

pytestmark = pytest.mark.usefixtures("torch_backend")

PREFILL = PrefillCase("gdn", 4, 8, (300,), dim=32)
REPLAY = DecodeCase("kda", 2, 2, 1, torch.float32, ring=16, dim=32)
STEP = StepCase(replace(REPLAY, ring=0))
TREE = VerifyCase(REPLAY, (-1, 0, 0, 2))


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
        (STEP, lambda x, result, layer: x.convs[layer].state[:, :, 0].zero_(), "the convolution's state"),
        (TREE, lambda x, result, layer: x.bare.ring(layer).d[:, :, 10].mul_(0.9), "the ring's d"),  # the last accepted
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


@pytest.mark.parametrize(
    ("rule", "gate"), [("gdn", "bounded"), ("kda", "bounded"), ("kda", "unbounded"), ("kda", "unbounded strong")]
)
def test_expected_values_joined_from_pieces_match_the_reference(monkeypatch, rule, gate):
    monkeypatch.setattr("plait.bench.families.prefill.PIECE_TOKENS", 70)
    case = PrefillCase(rule, 2 if rule == "gdn" else 4, 4, (215, 1, 140), dim=32, gate=gate)
    x = case.inputs(DEVICE)
    expected = case.expected(x, 0)
    out = reference.delta_prefill(*x[:6], cu_seqlens=x.cu_seqlens, **x.options())
    for part, right in case.sample(x, 0, (out, x.state)).items():
        assert (expected[part] - right).norm() < 1e-5 * right.norm(), part


def test_the_final_gates_of_gdns_peers_stand_for_plaits_raw_ones():
    case = PrefillCase("gdn", 1, 3, (40,), dim=32)
    raw, final = case.inputs(DEVICE), case.peer_inputs(case.inputs(DEVICE))
    assert raw.g.max() > 0 > final.g.max()
    assert final.gate is None
    for x in (raw, final):
        reference.delta_prefill(*x[:6], cu_seqlens=x.cu_seqlens, **x.options())
    assert (final.state - raw.state).norm() < 1e-5 * raw.state.norm()


def test_the_unbounded_gate_has_the_inputs_of_the_bounded_one():
    bounded, unbounded = (PrefillCase("kda", 2, 2, (9,), gate=gate).inputs(DEVICE) for gate in ("bounded", "unbounded"))
    assert all(map(torch.equal, (*bounded[:-1], *bounded.gate[:2]), (*unbounded[:-1], *unbounded.gate[:2])))
    assert (bounded.gate.lower_bound, unbounded.gate.lower_bound) == (-5, None)


def test_strong_decay_nears_20_in_every_head_beside_weak_decay():
    x = PrefillCase("kda", 8, 8, (64,), gate="unbounded strong").inputs(DEVICE)
    decay = x.gate.A_log.exp()[:, None] * softplus(x.g[0] + x.gate.dt_bias.view(8, -1))
    assert decay.max() < 20.01
    assert (decay.mean(0) > 17).sum(-1).tolist() == [16] * 8
    assert decay.mean(0).amin(-1).max() < 0.1


@pytest.mark.parametrize("rule", ["gdn", "kda"])
def test_without_decay_much_of_a_state_survives_1000_tokens(rule):
    x = PrefillCase(rule, 1, 1, (1000,), gate="no decay").inputs(DEVICE)
    before = x.state.norm()
    x.v.zero_()
    reference.delta_prefill(*x[:6], cu_seqlens=x.cu_seqlens, **x.options())
    assert x.state.norm() > 0.5 * before


def test_a_run_steps_every_layers_own_pool():
    work = DecodeCase("gdn", 1, 1, 2, torch.float32, dim=32).build(device=DEVICE)
    before = [pool.clone() for pool in work.inputs.pools]
    work.run()
    assert [not torch.equal(*pair) for pair in zip(before, work.inputs.pools, strict=True)] == [True] * 16


def test_a_run_verifies_every_layer_before_it_commits_any(monkeypatch):
    work, calls = TREE.build(device=DEVICE), []
    monkeypatch.setattr(plait, "delta_verify", lambda *tensors, **options: (calls.append("verify"), tensors[5]))
    monkeypatch.setattr(plait, "delta_commit", lambda pool, drafts, *rest, **options: calls.append(drafts.data_ptr()))
    work.run()
    assert calls == ["verify"] * 16 + [pool.data_ptr() for pool in work.inputs.bare.pools]


def test_cursors_are_spread_evenly_over_requests_and_over_layers():
    x = replace(REPLAY, batch=16).inputs(DEVICE)
    cursors = torch.stack([x.ring(layer).cursor[x.slots] for layer in range(16)])
    assert cursors[3].sort().values.tolist() == cursors[:, 3].sort().values.tolist() == list(range(16))


def test_accepted_paths_have_every_length_equally_often():
    case = next(case for case in cases("verify") if case.name == "gdn B64 float32 tree8")
    assert Counter(count for count, _ in case.accepted()) == {1: 16, 2: 16, 3: 16, 4: 16}
    assert set(case.accepted()) == {(1, 0), (2, 1), (2, 2), (3, 3), (3, 4), (3, 5), (4, 6), (4, 7)}


def test_verify_moves_three_states_without_a_ring_and_under_two_with_one():
    states = {case.name: case.nbytes / case.bare.batch / case.bare.state_bytes for case in cases("verify")}
    assert 3 < states["gdn B64 float32 chain4"] < 3.15
    assert 1.4 < states["gdn B64 float32 chain4 ring"] < 1.6


def test_paged_decode_reads_shuffled_pages_of_16(monkeypatch):
    monkeypatch.setattr(plait, "paged_attention", lambda q, k_cache, v_cache, table, lengths, causal: (k_cache, table))
    k_cache, table = PagedDecodeCase(4, 2, 32, 32, 3, 64).build(device=DEVICE).step(0)
    pages = table.flatten().tolist()
    assert k_cache.shape[1] == 16
    assert pages != sorted(pages) == list(range(12))


@pytest.mark.parametrize(
    ("family", "floors"),
    [
        ("gdn-prefill", [54, 54, 55, 108, 54, 4, 298, 110, 108, 867, 54]),
        ("kda-prefill", [79, 84, 86, 238, 59, 6, 329, 141, 157, 1252, *[79, 86, 238, 59] * 2, 59]),
        (
            "decode",
            [*[1.5, 7.8, 62.6, 250, 31.3, 125] * 2, 1.5, 2, 15.6, 62.6, 7.8, 31.3, 1.5, 2.9, 23.5, 94, 11.7, 47],
        ),
        ("residual", [1.5, 1.5, 1.5, 1.5, 1.5, 2.1, 41, 82, 137]),
        ("packed-attention", [171]),
        ("paged-prefill", [*[347] * 8, 344, 132, 344, 257]),
        ("paged-decode", [16, 125, 125, 62.6, 125, 126, 7.8, 15.6, 105, 211, 106]),
        ("latent-decode", [71, 71, 4.4, 4.5, 59.5, 60]),
    ],
)
def test_floors_on_an_h200(family, floors):
    found = [KNOWN_CARDS[0].floor_us(case.nbytes, case.flops) for case in cases(family)]
    assert found == pytest.approx(floors, rel=0.025)


def test_decodes_on_other_layouts_do_the_work_of_the_plain_one():
    assert [case.flops / plain.flops for case, plain in PLAIN.items() if case.family == "paged-decode"] == [1] * 3


@pytest.mark.gpu
def test_packed_fa2_aligns_its_mask_as_plait_does():
    RaggedCase("paged-prefill", "batch", 4, 2, 64, (20, 1, 4), (30, 50, 33)).build("fa2", DEVICE).check()


def test_replay_moves_81_kib_for_each_fp32_head():
    kda = next(case for case in cases("replay") if case.name == "kda B1 float32")
    assert kda.nbytes / 32 / 1024 == pytest.approx(81, abs=0.5)


def test_every_case_has_its_own_name():
    assert len({(case.family, case.name) for case in BENCHMARKS}) == len(BENCHMARKS)
    assert [len(cases(family)) for family in FAMILIES] == [11, 19, 24, 24, 22, 28, 8, 9, 36, 8, 12, 1, 12, 11, 6, 6, 17]
    assert {*BASELINES.values(), *WITHOUT_RING.values(), *BARE.values(), *PLAIN, *PLAIN.values()} <= set(CASES)


def test_recorded_peers_are_found_by_the_names_of_their_cases():
    def recorded(case):
        return recorded_times("NVIDIA H200", Row(case.family, case.name, case.nbytes, case.flops, 0))

    counts = [sum(bool(recorded(case)) for case in cases(family)) for family in FAMILIES]
    assert counts == [6, 6, 12, 6, 0, 0, 0, 9, 0, 0, 12, 0, 0, 2, 0, 0, 0]


def test_the_ragged_cases_have_the_lengths_in_their_names():
    for family in ("gdn-prefill", "kda-prefill"):
        short, skewed = (case.lengths for case in cases(family) if "ragged" in case.name)
        assert (len(short), min(short), max(short)) == (256, 1, 64)
        assert sorted(skewed) == [1] * 63 + [8192]


def test_an_unknown_family_is_named():
    with pytest.raises(ValueError, match=r"'gdn'.*gdn-prefill"):
        cases("gdn")
