"""A panel for each family, with each contender's share of the floor on each case. Whole models show their speed."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from plait.bench.families.host import HOST
from plait.bench.model.passes import MODEL
from plait.bench.peers import PEERS, PLAIT
from plait.bench.recorded import recorded_times
from plait.bench.results import Results, Row

_COLORS = {name: f"C{index}" for index, name in enumerate((PLAIT, *PEERS))}
_GROUP_WIDTH = 0.8


def _draw_family(axes: Axes, card: str, rows: Sequence[Row]) -> None:
    series: dict[tuple[str, bool], dict[int, float]] = {}
    for place, row in enumerate(rows):
        measured = row.times()
        for name, us in (recorded_times(card, row) | measured).items():
            series.setdefault((name, name not in measured), {})[place] = row.floor_us / us
    names = sorted({name for name, _ in series}, key=lambda name: (name != PLAIT, name))
    for (name, recorded), shares in sorted(series.items(), key=lambda item: names.index(item[0][0])):
        width, color = _GROUP_WIDTH / len(names), _COLORS.get(name, "gray")
        axes.bar(
            [place + (names.index(name) + 0.5) * width - _GROUP_WIDTH / 2 for place in shares],
            list(shares.values()),
            width,
            label=f"{name}, recorded" if recorded else name,
            color="white" if recorded else color,
            edgecolor=color,
            hatch="////" if recorded else None,
        )
    axes.axhline(1, color="black", linewidth=0.8, linestyle=":")
    axes.set_xticks(range(len(rows)), [row.case.replace(" ", "\n") for row in rows], fontsize=8)
    axes.set(title=rows[0].family, ylabel="share of the floor", xlim=(-0.5, len(rows) - 0.5))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if series:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)


def _draw_passes(axes: Axes, rows: Sequence[Row]) -> None:
    for place, row in enumerate(rows):
        times = row.times()
        for side, (name, us) in enumerate(sorted(times.items(), key=lambda item: item[0] != PLAIT)):
            speed, label = max(times.values()) / us, PLAIT if name == PLAIT else "SGLang's Triton kernels, or cuDNN"
            color = _COLORS[PLAIT] if name == PLAIT else "silver"
            bars = axes.bar(place + (side - 0.5) * 0.4, speed, 0.4, color=color, label=None if place else label)
            lead = f"{speed:.2f}x\n" if name == PLAIT and len(times) > 1 else ""
            axes.bar_label(bars, [f"{lead}{us / 1e3:.3g} ms"], fontsize=9, padding=2)
    axes.set_xticks(range(len(rows)), ["\n".join(row.case.rsplit(" ", 1)) for row in rows])
    axes.set(title="All mixer kernels of one forward pass", ylabel="speed")
    axes.margins(y=0.22)
    axes.spines[["top", "right"]].set_visible(False)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(loc="upper left", frameon=False)


def draw(results: Results) -> Figure:
    families = {name: rows for name, rows in results.families().items() if name != HOST}  # which has no floor
    seconds = {model: done.seconds for model, done in results.compile.items() if done.seconds is not None}
    heights = [2.6] * len(families) + [1.2] * bool(seconds)
    width = max(11, 2.5 + 0.8 * max(map(len, families.values()), default=0))  # keeps the labels apart
    figure = Figure(figsize=(width, 0.5 + sum(heights)), layout="constrained")
    figure.suptitle(results.card.name)
    if not heights:
        return figure
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for axes, (family, rows) in zip(panels, families.items(), strict=False):
        if family == MODEL:
            _draw_passes(axes, rows)
        else:
            _draw_family(axes, results.card.name, rows)
    if seconds:
        panels[-1].barh([model.replace(", ", ",\n") for model in seconds], list(seconds.values()), color=_COLORS[PLAIT])
        panels[-1].set(title="compile", xlabel="seconds from an empty cache")
    return figure
