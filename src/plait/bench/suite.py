"""A whole run: the chosen cases, models and peers, with a progress bar and a file that is always up to date."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from plait.bench.card import current_card
from plait.bench.compile_time import time_compile
from plait.bench.families.base import Benchmark
from plait.bench.model.configs import Rank
from plait.bench.model.hosted import Hosted
from plait.bench.peers import PEERS, TRANSFORMERS, installed_versions
from plait.bench.report import describe
from plait.bench.results import Results
from plait.bench.runner import Job, plan, run_jobs


def has_gpu() -> bool:
    return torch.cuda.is_available()


def _fill(
    results: Results, models: Mapping[str, Rank], hosted: Sequence[Hosted], jobs: Sequence[Job], device: str
) -> Iterator[str]:
    """Adds one result at a time, and yields it in a few words."""
    for name, model in models.items():
        done = results.compile[name] = time_compile(model)
        yield done.message or f"{done.seconds:.1f} s"
    for run in hosted:
        generated = run.measure(device)
        results.generation[generated.name] = generated
        yield generated.message or f"{generated.first_token_ms:.0f} ms, {generated.tokens_per_s:.1f} tokens/s"
    for (case, contender), result in zip(jobs, run_jobs(jobs, device), strict=True):
        results.add(case, contender, result)
        yield f"{describe(result)} {result.message or 'us'}"


def run_suite(
    cases: Sequence[Benchmark],
    models: Mapping[str, Rank],
    peers: Sequence[str],
    path: Path,
    device: str = "cuda",
    with_plait: bool = True,
    hosted: Sequence[Hosted] = (),
) -> Results:
    wanted = [name for name in peers if any(case.has(name) for case in cases)]
    missing = {name: why for name in wanted if (why := PEERS[name].why_missing())}
    if hosted and (why := TRANSFORMERS.why_missing()):
        missing["transformers"], hosted = why, ()
    results = Results(current_card(), installed_versions(), missing=missing)
    results.save(path)  # a path that cannot be written shows now, not after the first result

    jobs = plan(cases, [name for name in wanted if name not in missing], with_plait)
    labels = [f"compile {name}" for name in models] + [run.name for run in hosted]
    labels += [f"{case.family} {case.name}, {name}" for case, name in jobs]
    console, outcomes = Console(stderr=True), _fill(results, models, hosted, jobs, device)
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), TextColumn("{task.description}")
    # A thread that redraws the bar could hold up a launch between two timing events, so it is drawn between jobs.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as progress:
        task = progress.add_task("", total=len(labels))
        for finished, label in enumerate(labels):
            progress.update(task, description=label, completed=finished, refresh=True)
            outcome = next(outcomes)
            results.save(path)
            if not console.is_terminal:
                console.out(f"{finished + 1}/{len(labels)} {label}: {outcome}", highlight=False)
    return results
