"""Turns one GPU's times and the assumed links into a projection, as Markdown."""

from collections.abc import Mapping
from typing import NamedTuple

from plait.bench.report import markdown_table
from plait.bench.scaling.measure import Measured
from plait.bench.scaling.setting import Setting

Results = Mapping[Setting, Mapping[str, Measured]]  # by mixer


class Layer(NamedTuple):
    total_ms: float
    waiting_ms: float  # the part of it in which the GPU only waits for its link


def attention_layer(setting: Setting, ring: Measured) -> Layer:
    """Each step but the last has the next keys on their way, and lasts as long as the slower of the two."""
    own, earlier, later = ring.ms.values()
    steps = [own, *[earlier] * setting.middle, *[later] * (setting.cluster.ranks - 1 - setting.middle)]
    total = sum(map(max, steps, [*map(setting.cluster.exchange_ms, ring.rounds), 0.0]))
    return Layer(total, total - sum(steps))


def linear_layer(setting: Setting, delta: Measured, conv: Measured) -> Layer:
    """Nothing overlaps its three exchanges."""
    waiting = sum(map(setting.cluster.exchange_ms, [*conv.rounds, *delta.rounds]))
    work = conv.ms["convolution"] + delta.ms["passes"] + delta.ms["fold"] + delta.ms["correction"]
    return Layer(work + waiting, waiting)


def _number(x: float) -> str:
    """About three digits."""
    return f"{x:.0f}" if x >= 100 else f"{x:.3g}" if x >= 1e-3 else f"{x:.6f}"


def _measured(setting: Setting, mixers: Mapping[str, Measured]) -> dict[str, str]:
    ring = {f"Ring: {name}": _number(ms) for name, ms in mixers["ring"].ms.items()}
    linear = {name.capitalize(): _number(ms) for mixer in ("conv", "delta") for name, ms in mixers[mixer].ms.items()}
    return {"Shard": str(setting.shard), **ring, **linear, "Error": f"{max(x.error for x in mixers.values()):.1e}"}


def _sent(setting: Setting, mixers: Mapping[str, Measured]) -> dict[str, str]:
    titles = {"ring": "Ring attention", "delta": "Delta rule", "conv": "Convolution"}
    return {title: _number(mixers[mixer].sent / 1e6) for mixer, title in titles.items()}


def _projected(setting: Setting, mixers: Mapping[str, Measured]) -> dict[str, str]:
    attention, linear = attention_layer(setting, mixers["ring"]), linear_layer(setting, mixers["delta"], mixers["conv"])
    counts = setting.model.attention_layers, setting.model.linear_layers
    total, waiting = (counts[0] * first + counts[1] * second for first, second in zip(attention, linear, strict=True))
    return {
        "Assumed link": f"{setting.cluster.gigabytes_per_s:g} GB/s, {setting.cluster.round_us:g} us",
        "An attention layer, ms": _number(attention.total_ms),
        "A linear layer, ms": _number(linear.total_ms),
        "Layers": f"{counts[0]} + {counts[1]}",
        "All mixers, s": _number(total / 1e3),
        "Waiting for links": f"{waiting / total:.1%}",
    }


def markdown(results: Results, hardware: str) -> str:
    tokens = next(iter(results)).tokens
    sections = {
        f"Projected, not measured: the mixers on a prompt of {tokens:,} tokens": _projected,
        f"Measured on one {hardware}: a middle rank's work in a layer, in ms": _measured,
        "Counted: what the busiest rank sends in a layer, in MB": _sent,
    }
    parts = []
    for title, cells in sections.items():
        rows = [{"Model": x.model.name, "GPUs": str(x.cluster.ranks), **cells(x, results[x])} for x in results]
        parts += [f"### {title}", markdown_table(list(rows[0]), [list(row.values()) for row in rows])]
    return "\n\n".join(parts)
