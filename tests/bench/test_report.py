import json
from dataclasses import replace

import pytest

from plait.bench import cases
from plait.bench.card import KNOWN_CARDS
from plait.bench.plot import draw
from plait.bench.report import markdown
from plait.bench.results import CompileTime, Measurement, Results, ResultsError, load

H200, H100 = KNOWN_CARDS


def results_of(card, family, *times):
    """Each of `times` gives microseconds by contender, for the family's cases in order."""
    results = Results(card, {"torch": "2.11"})
    for case, by_contender in zip(cases(family), times, strict=False):
        for name, us in by_contender.items():
            results.add(case, name, Measurement("ok", us, 2e-3, backend="triton"))
    return results


def cells(results, first, summary=False):
    """The other cells of each table row that opens with `first`."""
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown(results, summary).splitlines()]
    return [row[1:] for row in rows if row[:1] == [first]]


def test_a_row_has_time_rate_floor_error_and_ratio(card):
    results = results_of(card, "residual", *[{}] * 6, {"plait": 352.3, "sglang": 1000, "fla": 176.2})
    # 3 rows of 4096 x 7168 in bf16 are 176.2 MB.
    assert cells(results, "T4096 nvb1")[0] == ["352", "0.50 TB/s", "176", "50%", "2.0e-03", "1000", "176", "0.50x"]


def test_every_contenders_error_is_shown_even_if_it_was_refused(card):
    results, case = results_of(card, "kda-prefill", {"plait": 9}), cases("kda-prefill")[0]
    results.add(case, "sglang", Measurement("ok", 9, 4e-3))
    results.add(case, "helion", Measurement("wrong", error=0.3))
    results.add(case, "fla", Measurement("failed"))
    assert cells(results, "Relative error") == [["plait", "SGLang", "Helion", "FLA"]]
    assert cells(results, case.name)[1] == ["2.0e-03", "4.0e-03", "3.0e-01", "-"]


def test_long_and_unbounded_cases_are_compared_with_their_baselines(card):
    times = {"32 1x16384": 800, "32 1x131072": 6720, "32 1x8192": 400, "32 1x8192 unbounded": 480}
    times["32 8x1024 unbounded"] = 1  # without its baseline
    results = Results(card, {})
    for case in cases("kda-prefill"):
        if case.name in times:
            results.add(case, "plait", Measurement("ok", times[case.name]))
    assert cells(results, "32 1x131072")[1] == ["51.3", "32 1x16384", "48.8", "+5%"]
    assert cells(results, "32 1x8192 unbounded")[1] == ["58.6", "32 1x8192", "48.8", "+20%"]
    assert len(cells(results, "32 8x1024 unbounded")) == 1


def results_by_name(card, times):
    results = Results(card, {})
    for (family, name), by_contender in times.items():
        case = next(case for case in cases(family) if case.name == name)
        for contender, us in by_contender.items():
            results.add(case, contender, Measurement("ok", us))
    return results


def test_a_ring_is_compared_with_plain_decode_and_with_each_peers_best_way(card):
    times = {
        ("decode", "kda B64 float32"): {"plait": 60, "sglang": 80, "helion": 70},
        ("replay", "kda B64 float32"): {"plait": 40, "sglang": 99, "helion": 64},
        ("verify", "gdn B64 float32 tree8"): {"sglang": 150},
        ("verify", "gdn B64 float32 tree8 ring"): {"plait": 50},
    }
    results = results_by_name(card, times)
    assert ["40.0", "60.0", "1.50x", "Helion, ring", "64.0", "1.60x"] in cells(results, "kda B64 float32")
    assert cells(results, "gdn B64 float32 tree8 ring")[-1] == ["50.0", "-", "-", "SGLang, plain", "150", "3.00x"]


def test_a_fused_step_is_compared_with_its_recurrence(card):
    times = {("decode", "gdn 4/8 B8 float32"): {"plait": 5}, ("step", "gdn 4/8 B8 float32"): {"plait": 6}}
    assert cells(results_by_name(card, times), "gdn 4/8 B8 float32")[-1] == ["6.0", "5.0", "+20%"]


def test_another_layout_is_compared_with_the_plain_case_by_rate(card):
    times = {
        ("attention", "16/2 d256 8x2048 causal"): {"plait": 400},
        ("packed-attention", "16/2 d256 mixed causal"): {"plait": 250},  # with 49% of the FLOPs
    }
    row = cells(results_by_name(card, times), "16/2 d256 mixed causal")[-1]
    assert row == ["250", "16/2 d256 8x2048 causal", "400", "0.79x"]


def test_host_times_have_no_floor_and_no_panel(card):
    results = results_of(card, "host", {"plait": 20, "sglang": 45})
    assert cells(results, "decode gdn B1 float32")[0] == ["20.0", "45.0"]
    assert not draw(results).axes


def test_scratch_is_shown_against_the_size_of_q_k_and_v(card):
    results = Results(card, {})
    results.add(cases("gdn-prefill")[0], "plait", Measurement("ok", 9, scratch_bytes=96 << 20))
    assert cells(results, "16/32 1x8192")[1] == ["96.0", "75%"]


def test_the_summary_stars_recorded_peers_that_add_a_case():
    results = results_of(H200, "gdn-prefill", {"plait": 269, "sglang": 807})
    header = ["plait", "SGLang", r"FLA\*", r"FlashQLA\*", r"FlashInfer\*", "Floor"]
    assert cells(results, "Case", summary=True) == [header]
    assert cells(results, "16/32 1x8192", summary=True)[0] == ["269", "807", "538", "351", "267", "54.2"]
    assert cells(results, "**plait against it**", summary=True) == [["", "3.00x", "2.00x", "1.30x", "0.99x", ""]]
    results.add(cases("gdn-prefill")[1], "plait", Measurement("ok", 200))
    assert r"SGLang\*" in cells(results, "Case", summary=True)[0]


def test_geometric_means_cover_the_cases_that_both_sides_have(card):
    results = results_of(
        card,
        "gdn-prefill",
        {"plait": 100, "sglang": 200, "fla": 400, "flashqla": 25},
        {"plait": 100, "sglang": 800, "fla": 450},
        {"sglang": 1},
    )
    assert cells(results, "sglang") == [["4.00x", "2 of 3"]]
    assert cells(results, "flashqla") == [["0.25x", "1 of 3"]]
    assert cells(results, "the better of sglang and fla") == [["3.00x", "2 of 3"]]
    assert cells(results, "the best peer") == [["1.06x", "2 of 3"]]


def test_recorded_figures_are_apart_and_only_on_their_own_card():
    results = results_of(H200, "gdn-prefill", {"plait": 269})
    measured, recorded = cells(results, "16/32 1x8192")
    assert measured[-1] == "-"
    assert recorded == ["632", "538", "351", "267", "0.99x"]
    assert cells(results, "the better of sglang and fla") == [["2.00x", "1 of 1"]]
    for other in (H100, replace(H200, name="NVIDIA H200 NVL")):
        assert "ecorded" not in markdown(replace(results, card=other))


def test_recorded_attention_rates_become_times():
    us = 2 * 16 * 8192**2 * 512 / 620e6  # twice FA2's 310 TFLOP/s
    results = results_of(H200, "attention", {"plait": us})
    assert cells(results, "16/2 d256 2x8192 causal")[0][1] == "620 TFLOP/s"
    assert cells(results, "fa2") == [["2.00x", "1 of 1"]]


def test_problems_are_spelled_out(card):
    results = Results(card, {}, missing={"fa4": "needs flash-attn-4"})
    results.add(cases("decode")[0], "plait", Measurement("wrong", message="the state is off"))
    results.compile["Model"] = CompileTime("failed", message="no compiler")
    for text in ("plait wrong: the state is off", "fa4 (needs flash-attn-4)", "Model failed: no compiler"):
        assert text in markdown(results)
    assert results.plait_failures() == 2
    assert not draw(results).axes[0].patches


def test_the_plot_shows_shares_of_the_floor_and_marks_recorded_peers():
    results = results_of(H200, "residual", {"plait": 3.0, "sglang": 15.0})
    results.compile["Model"] = CompileTime("ok", 41.0, 9)
    shares, seconds = draw(results).axes
    heights = {bars.get_label(): bars[0].get_height() for bars in shares.containers}
    assert heights == pytest.approx({"plait": 0.5, "sglang": 0.1, "fla, recorded": 1.5 / 5.2})
    assert seconds.patches[0].get_width() == 41


def test_merging_keeps_the_later_result(card, tmp_path):
    first = results_of(card, "decode", {"plait": 9, "sglang": 5})
    first.missing["helion"] = "needs helion"
    first.save(tmp_path / "a")
    results_of(card, "decode", {"plait": 4, "helion": 3}, {"plait": 8}).save(tmp_path / "b")
    merged = load([tmp_path / "a", tmp_path / "b"])
    assert [row.times() for row in merged.rows] == [{"plait": 4, "sglang": 5, "helion": 3}, {"plait": 8}]
    assert (merged.missing, merged.runs) == ({}, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "does not hold results"),
        ("[1]", "does not hold results"),
        ('{"format": 1}', "does not hold results"),
        (json.dumps({"format": 2}), "has format 2"),
    ],
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "a").write_text(text)
    with pytest.raises(ResultsError, match=message):
        load([tmp_path / "a"])


def test_cards_are_not_merged(tmp_path):
    Results(H200, {}).save(tmp_path / "a")
    Results(H100, {}).save(tmp_path / "b")
    with pytest.raises(ResultsError, match=r"H100.*H200"):
        load([tmp_path / "a", tmp_path / "b"])
