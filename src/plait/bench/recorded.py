"""Peers' times from earlier runs on one kind of card, for those that are slow to tune or hard to install."""

import functools
import json
from importlib.resources import files
from typing import Any

from plait.bench.results import Row


@functools.cache
def _data() -> dict[str, Any]:
    return json.loads(files("plait.bench").joinpath("recorded.json").read_text())


def recorded_versions() -> dict[str, str]:
    return _data()["versions"]


def recorded_times(card: str, row: Row) -> dict[str, float]:
    """Microseconds by peer. There are none for any other card, where they would mislead."""
    if card != _data()["card"]:
        return {}
    times, rates = (_data()[unit].get(row.family, {}).get(row.case, {}) for unit in ("us", "teraflops_per_s"))
    return times | {peer: row.flops / rate / 1e6 for peer, rate in rates.items()}
