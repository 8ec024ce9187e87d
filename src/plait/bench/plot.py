"""A panel for each family, with each contender's share of the floor on each case."""

from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from plait.bench.families.host import HOST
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
    for axes, rows in zip(panels, families.values(), strict=False):
        _draw_family(axes, results.card.name, rows)
    if seconds:
        panels[-1].barh([model.replace(", ", ",\n") for model in seconds], list(seconds.values()), color=_COLORS[PLAIT])
        panels[-1].set(title="compile", xlabel="seconds from an empty cache")
    return figure
