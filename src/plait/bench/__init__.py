"""Benchmarks of plait beside its peers. `plait bench` runs them; a script can use the parts:

for case in cases("gdn-prefill"):
    work = case.build()  # or case.build("sglang")
    work.check()
    print(case.name, time_graph(work.run) / case.layers)
"""

from plait.bench.catalogue import FAMILIES, cases
from plait.bench.families.base import Benchmark, Runnable, WrongResult
from plait.bench.timing import CaptureError, time_graph

__all__ = ["FAMILIES", "Benchmark", "CaptureError", "Runnable", "WrongResult", "cases", "time_graph"]
