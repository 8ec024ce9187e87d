"""Everything that is timed in a CUDA graph or on the host, by family."""

from collections.abc import Iterator

from plait.bench import families
from plait.bench.families.base import Benchmark
from plait.bench.model.configs import MODELS
from plait.bench.model.passes import ModelPass


def _passes() -> Iterator[ModelPass]:
    for name, rank in MODELS.items():
        shapes = rank.shapes
        if shapes.linear and shapes.attention:
            for batch, keys, decodes in ((1, 8192, False), (64, 4096, True)):
                yield ModelPass(name, shapes.linear, shapes.attention, shapes.residuals, batch, keys, decodes)


PASSES = tuple(_passes())
BENCHMARKS: tuple[Benchmark, ...] = (
    *families.CASES,
    *PASSES,
    *(part for whole in PASSES for ways in whole.parts() for part in ways),
)
FAMILIES = tuple(dict.fromkeys(case.family for case in BENCHMARKS))


def cases(family: str) -> list[Benchmark]:
    if family not in FAMILIES:
        raise ValueError(f"cases: {family!r} is not a family of timed cases: use one of {', '.join(FAMILIES)}")
    return [case for case in BENCHMARKS if case.family == family]
