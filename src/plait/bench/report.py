"""Results as Markdown. Columns are padded, so it also reads well in a terminal."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean

from plait.bench.families import BARE, BASELINES, PLAIN, UNSHARED, WITHOUT_RING
from plait.bench.families.base import Case
from plait.bench.families.host import HOST
from plait.bench.peers import PLAIT
from plait.bench.recorded import recorded_times, recorded_versions
from plait.bench.results import Generated, Measurement, Results, Row

Times = dict[str, float]  # microseconds by peer, on one case
PORTABLE_PREFILL_PEERS = ("sglang", "fla")
_BOUND_BY_FLOPS = ("attention", "packed-attention", "paged-prefill")
_TITLES = {
    "sglang": "SGLang",
    "helion": "Helion",
    "fla": "FLA",
    "fla-gluon": "FLA Gluon",
    "flashinfer": "FlashInfer",
    "flashqla": "FlashQLA",
    "flashkda": "FlashKDA",
    "cudnn": "cuDNN",
    "fa2": "FA2",
    "fa4": "FA4",
}


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(3, *map(len, column)) for column in zip(header, *rows, strict=True)]
    rule = ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])]
    padded = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in (header, rule, *rows)]
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:.1f}" if us < 100 else f"{us:.0f}"


def describe(result: Measurement | None) -> str:
    if result is None or result.us is None:
        return result.status if result else "-"
    return _time(result.us) + ("" if result.graph else " (eager)")


def _error(result: Measurement | Generated | None) -> str:
    return "-" if result is None or result.error is None else f"{result.error:.1e}"


def _rate(row: Row, us: float) -> str:
    if row.family in _BOUND_BY_FLOPS:
        return f"{row.flops / us / 1e6:.0f} TFLOP/s"
    return f"{row.nbytes / us / 1e6:.2f} TB/s"


def _speedup(row: Row, peers: Times, among: Sequence[str] | None = None) -> float | None:
    """How many times faster plait is than the best of these peers."""
    own, theirs = row.times().get(PLAIT), [us for name, us in peers.items() if among is None or name in among]
    return min(theirs) / own if own and theirs else None


def _ratio(speedup: float | None) -> str:
    return "-" if speedup is None else f"{speedup:.2f}x"


def _names(by_case: Sequence[dict]) -> list[str]:
    return [name for name in dict.fromkeys(name for case in by_case for name in case) if name != PLAIT]


def speedups(rows: Sequence[Row], peers: Sequence[Times]) -> dict[str, tuple[float, int]]:
    """For each rival, the geometric mean of plait's speedup and the number of cases that both have a time for."""
    names = _names(peers)
    rivals: dict[str, Sequence[str]] = {name: [name] for name in names}
    if rows[0].family.endswith("prefill") and set(PORTABLE_PREFILL_PEERS) <= set(names):
        rivals[f"the better of {' and '.join(PORTABLE_PREFILL_PEERS)}"] = PORTABLE_PREFILL_PEERS
    if len(names) > 1:
        rivals["the best peer"] = names
    means = {}
    for rival, among in rivals.items():
        if ratios := [ratio for row, times in zip(rows, peers, strict=True) if (ratio := _speedup(row, times, among))]:
            means[rival] = geometric_mean(ratios), len(ratios)
    return means


def _means(title: str, rows: Sequence[Row], peers: Sequence[Times]) -> Iterator[str]:
    if means := speedups(rows, peers):
        cells = [[rival, _ratio(mean), f"{count} of {len(rows)}"] for rival, (mean, count) in means.items()]
        yield markdown_table([title, "Geometric mean", "Cases"], cells)


def _measured(rows: Sequence[Row]) -> Iterator[str]:
    names = _names([row.contenders for row in rows])
    peers = [{name: us for name, us in row.times().items() if name != PLAIT} for row in rows]
    cells = []
    for row, times in zip(rows, peers, strict=True):
        own, us = row.contenders.get(PLAIT), row.times().get(PLAIT)
        cells.append(
            [
                row.case,
                describe(own),
                _rate(row, us) if us else "-",
                _time(row.floor_us),
                f"{row.floor_us / us:.0%}" if us else "-",
                _error(own),
                *(describe(row.contenders.get(name)) for name in names),
                _ratio(_speedup(row, times)),
            ]
        )
    yield markdown_table(["Case", PLAIT, "Rate", "Floor", "Of floor", "Error", *names, "Against best"], cells)
    if timed := [row for row in rows if PLAIT in row.times()]:
        share = geometric_mean(row.floor_us / row.times()[PLAIT] for row in timed)
        backends = ", ".join(sorted({row.contenders[PLAIT].backend for row in timed}))
        yield f"Geometric mean of the share of the floor: {share:.0%}. Backend: {backends}."
    yield from _means("Against", rows, peers)


def _summary(card: str, rows: Sequence[Row]) -> Iterator[str]:
    """Every time in one table. A peer's recorded times get a column if they cover a case that it was not timed on."""
    measured, recorded = [row.times() for row in rows], [recorded_times(card, row) for row in rows]
    columns = [
        (_TITLES.get(name, name), name, measured, [describe(row.contenders.get(name)) for row in rows])
        for name in _names([row.contenders for row in rows])
    ] + [
        (f"{_TITLES.get(name, name)}\\*", name, recorded, [_time(times.get(name)) for times in recorded])
        for name in _names(recorded)
        if any(name in then and name not in now for then, now in zip(recorded, measured, strict=True))
    ]
    cells = [
        [row.case, describe(row.contenders.get(PLAIT)), *(texts[place] for *_, texts in columns), _time(row.floor_us)]
        for place, row in enumerate(rows)
    ]
    means = [_ratio(speedups(rows, times).get(name, (None, 0))[0]) for _, name, times, _ in columns]
    header = ["Case", PLAIT, *(title for title, *_ in columns), "Floor"]
    yield markdown_table(header, [*cells, ["**plait against it**", "", *means, ""]])


def _accuracy(rows: Sequence[Row]) -> Iterator[str]:
    names = [PLAIT, *_names([row.contenders for row in rows])]
    cells = [[row.case, *(_error(row.contenders.get(name)) for name in names)] for row in rows]
    yield markdown_table(["Relative error", *(_TITLES.get(name, name) for name in names)], cells)


def _per_token(rows: Sequence[Row]) -> Iterator[str]:
    times = {(row.family, row.case): row.times().get(PLAIT) for row in rows}
    cells = []
    for case, baseline in BASELINES.items():
        ns = [us * 1e3 / sum(each.lengths) for each in (case, baseline) if (us := times.get((each.family, each.name)))]
        if len(ns) == 2:
            cells.append([case.name, f"{ns[0]:.1f}", baseline.name, f"{ns[1]:.1f}", f"{ns[0] / ns[1] - 1:+.0%}"])
    if cells:
        yield markdown_table(["Time per token", "ns", "Baseline", "Baseline's ns", "Change"], cells)


def _pairs(results: Results, family: str, related: dict[Case, Case]) -> Iterator[tuple[Row, Times]]:
    """Each of the family's rows that plait has a time for, with the times of its related case if that has any."""
    rows = {(row.family, row.case): row for row in results.rows}
    for case, other in related.items():
        row, other_row = rows.get((case.family, case.name)), rows.get((other.family, other.name))
        if case.family == family and row and other_row and PLAIT in row.times() and other_row.times():
            yield row, other_row.times()


def _ring_gain(results: Results, family: str) -> Iterator[str]:
    """A peer's fastest way is often to do without its ring."""
    cells = []
    for row, plain in _pairs(results, family, WITHOUT_RING):
        own = row.times()[PLAIT]
        peers = {
            f"{_TITLES.get(name, name)}, {way}": us
            for way, times in (("ring", row.times()), ("plain", plain))
            for name, us in times.items()
            if name != PLAIT
        }
        best = min(peers, key=peers.__getitem__, default="-")
        gain = _ratio(plain[PLAIT] / own if PLAIT in plain else None)
        against = _time(peers.get(best)), _ratio(_speedup(row, peers))
        cells.append([row.case, _time(own), _time(plain.get(PLAIT)), gain, best, *against])
    if cells:
        yield markdown_table(
            ["With a ring", PLAIT, "plait, plain", "Gain", "Best peer", "Its time", "Against it"], cells
        )


def _fusion_cost(results: Results, family: str) -> Iterator[str]:
    cells = [
        [row.case, _time(row.times()[PLAIT]), _time(bare[PLAIT]), f"{row.times()[PLAIT] / bare[PLAIT] - 1:+.0%}"]
        for row, bare in _pairs(results, family, BARE)
        if PLAIT in bare
    ]
    if cells:
        yield markdown_table(["Fused step", PLAIT, "Recurrence alone", "Change"], cells)


def _sharing_gain(results: Results, family: str) -> Iterator[str]:
    cells = [
        [row.case, _time(row.times()[PLAIT]), _time(calls[PLAIT]), _ratio(calls[PLAIT] / row.times()[PLAIT])]
        for row, calls in _pairs(results, family, UNSHARED)
        if PLAIT in calls
    ]
    if cells:
        yield markdown_table(["Shared passes", PLAIT, "Separate calls", "Gain"], cells)


def _layout_cost(results: Results, family: str) -> Iterator[str]:
    """By FLOPs per second, since a packed batch does other work than its dense one."""
    plain_of = {case.name: plain for case, plain in PLAIN.items() if case.family == family}
    cells = []
    for row, times in _pairs(results, family, PLAIN):
        if PLAIT in times:
            plain, own = plain_of[row.case], row.times()[PLAIT]
            speed = row.flops / own / (plain.flops / times[PLAIT])
            cells.append([row.case, _time(own), plain.name, _time(times[PLAIT]), _ratio(speed)])
    if cells:
        yield markdown_table(["Other layout", PLAIT, "Plain case", "Its time", "Rate against it"], cells)


def _host(rows: Sequence[Row]) -> Iterator[str]:
    names = [PLAIT, *_names([row.contenders for row in rows])]
    cells = [[row.case, *(describe(row.contenders.get(name)) for name in names)] for row in rows]
    yield markdown_table(["Time on the host", *(_TITLES.get(name, name) for name in names)], cells)


def _scratch(rows: Sequence[Row]) -> Iterator[str]:
    cells = [
        [row.case, f"{own.scratch_bytes / 2**20:.1f}", f"{own.scratch_bytes / row.qkv_bytes:.0%}"]
        for row in rows
        if row.qkv_bytes and (own := row.contenders.get(PLAIT)) and own.scratch_bytes is not None
    ]
    if cells:
        yield markdown_table(["Scratch memory", "MiB", "Of q, k and v"], cells)


def _modes(rows: Sequence[Row]) -> Iterator[str]:
    if modes := [f"- {row.case}: {result.mode}" for row in rows for result in row.contenders.values() if result.mode]:
        yield "\n".join(["The peers' fastest ways:", "", *modes])


def _problems(rows: Sequence[Row]) -> Iterator[str]:
    problems: dict[str, list[str]] = {}
    for row in rows:
        for name, result in row.contenders.items():
            if result.status != "ok":
                problems.setdefault(f"{name} {result.status}: {result.message}", []).append(row.case)
    if problems:
        yield "\n".join(f"- {problem} ({', '.join(cases)})" for problem, cases in problems.items())


def _recorded(card: str, rows: Sequence[Row]) -> Iterator[str]:
    peers = [recorded_times(card, row) for row in rows]
    if names := _names(peers):
        cells = [
            [row.case, *(_time(times.get(name)) for name in names), _ratio(_speedup(row, times))]
            for row, times in zip(rows, peers, strict=True)
            if times
        ]
        yield markdown_table(["Recorded earlier", *names, "Against best"], cells)
        yield from _means("Against recorded", rows, peers)


def _generation(runs: Sequence[Generated]) -> Iterator[str]:
    own = {run.compiled: run for run in runs if run.contender == PLAIT}
    cells = []
    for run in runs:
        ours, leads = own.get(run.compiled), ["-", "-"]
        if (
            ours
            and ours is not run
            and ours.first_token_ms
            and run.first_token_ms
            and ours.tokens_per_s
            and run.tokens_per_s
        ):
            leads = [_ratio(run.first_token_ms / ours.first_token_ms), _ratio(ours.tokens_per_s / run.tokens_per_s)]
        first = _time(run.first_token_ms) if run.status == "ok" else run.status
        cells.append([run.name, first, leads[0], _time(run.tokens_per_s), leads[1], _error(run)])
    yield markdown_table(["Run", "First token, ms", "plait's lead", "Tokens/s", "plait's lead", "Error"], cells)
    yield from (f"- {run.name} {run.status}: {run.message}" for run in runs if run.message)


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _blocks(results: Results, summary: bool) -> Iterator[str]:
    card = results.card
    yield (
        f"{card.name}; {_versions(results.versions)}.\n"
        f"Ceilings{', measured' if card.measured else ''}: {card.terabytes_per_s:.2f} TB/s, "
        f"{card.teraflops_per_s:.0f} TFLOP/s, {card.launch_us:.1f} us for a launch.\n"
        "Times are in microseconds. A ratio above 1 means that plait is faster."
    )
    if results.runs > 1:
        yield f"Merged from {results.runs} runs."
    if any(recorded_times(card.name, row) for row in results.rows):
        yield f"Recorded figures are not from this run. They were taken with {_versions(recorded_versions())}."
    if results.missing:
        yield f"Missing peers: {', '.join(f'{name} ({why})' for name, why in results.missing.items())}."
    for family, rows in results.families().items():
        yield f"### {family}"
        if family == HOST:
            yield from _host(rows)
        elif summary:
            yield from _summary(card.name, rows)
        else:
            yield from _measured(rows)
            yield from _recorded(card.name, rows)
        if summary or _names([row.contenders for row in rows]):  # the full table has plait's own error
            yield from _accuracy(rows)
        yield from _per_token(rows)
        yield from _ring_gain(results, family)
        yield from _fusion_cost(results, family)
        yield from _sharing_gain(results, family)
        yield from _layout_cost(results, family)
        yield from _scratch(rows)
        yield from _modes(rows)
        yield from _problems(rows)
    if results.generation:
        yield "### Qwen3.5-4B in Transformers"
        yield from _generation(list(results.generation.values()))
    if results.compile:
        yield "### compile"
        cells = [
            [
                model,
                _time(done.seconds) if done.status == "ok" else "failed",
                _time(done.cached_seconds),
                str(done.kernels or "-"),
            ]
            for model, done in results.compile.items()
        ]
        yield markdown_table(["Model", "Seconds from an empty cache", "From a full one", "Kernels"], cells)
        yield from (f"- {model} failed: {done.message}" for model, done in results.compile.items() if done.message)


def markdown(results: Results, summary: bool = False) -> str:
    return "\n\n".join(_blocks(results, summary))
