"""What an earlier release wrote still opens. Never edit or regenerate the file: a new format gets another."""

import json
from dataclasses import asdict
from pathlib import Path

from plait.bench.report import markdown
from plait.bench.results import load

FORMAT_1 = Path(__file__).with_name("bench-format-1.json")


def leaves(nest, path=()):
    if not isinstance(nest, (dict, list)):
        yield path, nest
        return
    for key, inner in nest.items() if isinstance(nest, dict) else enumerate(nest):
        yield from leaves(inner, (*path, key))


def test_a_benchmark_file_of_format_1_loads_whole():
    stored = json.loads(FORMAT_1.read_text())
    assert stored.pop("format") == 1
    assert all(stored.values())
    assert set(leaves(stored)) <= set(leaves(asdict(load([FORMAT_1]))))


def test_it_can_be_merged_saved_and_shown(tmp_path):
    load([FORMAT_1, FORMAT_1]).save(tmp_path / "merged.json")
    results = load([tmp_path / "merged.json"])
    assert results.rows == load([FORMAT_1]).rows
    shown = markdown(results, False)
    for name in (*(row.case for row in results.rows), *results.compile, *results.generation):
        assert name in shown
