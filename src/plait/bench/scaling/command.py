"""The command: checks and times each model on each cluster, and prints the tables."""

from collections.abc import Sequence
from typing import Annotated, NoReturn

import torch
import typer

from plait.bench.peers import installed_versions
from plait.bench.runner import summarize
from plait.bench.scaling.measure import Measured, compile_together, measure
from plait.bench.scaling.mixers import MIXERS
from plait.bench.scaling.setting import CLUSTERS, MODELS, TOKENS, Setting
from plait.bench.scaling.tables import Results, markdown
from plait.core.op import record_choices


def _refuse(message: str) -> NoReturn:
    typer.echo(f"plait.bench.scaling: {message}", err=True)
    raise typer.Exit(2)


def _gpu() -> tuple[str, str]:
    """(the device, words for it and its software)"""
    if not torch.cuda.is_available():
        _refuse("timing needs a GPU, and PyTorch finds none: see `plait doctor`")
    triton = installed_versions().get("triton")
    return "cuda", f"{torch.cuda.get_device_name()} (PyTorch {torch.__version__}, Triton {triton})"


def _measure_aloud(mixer: str, setting: Setting) -> Measured | None:
    """Reports at once, so that a later failure or interruption loses no figure. The backends show a fallback."""
    label = f"{setting.model.name} on {setting.cluster.ranks} GPUs, {mixer}"
    try:
        with record_choices() as choices:
            measured = measure(mixer, setting)
    except Exception as error:
        typer.echo(f"{label} failed: {summarize(f'{type(error).__name__}: {error}')}", err=True)
        return None
    times = ", ".join(f"{part} {ms:.4g} ms" for part, ms in measured.ms.items())
    backends = ", ".join(dict.fromkeys(f"{choice.op} on {choice.backend}" for choice in choices))
    typer.echo(f"{label}: {times}; error {measured.error:.1e}; {backends}", err=True)
    return measured


def _measure_all(settings: Sequence[Setting]) -> Results:
    """Leaves out a setting that fails, such as one that does not fit the GPU."""
    results = {}
    for setting in settings:
        mixers = {mixer: measured for mixer in MIXERS if (measured := _measure_aloud(mixer, setting))}
        if len(mixers) == len(MIXERS):
            results[setting] = mixers
    return results


def scaling(
    match: Annotated[str, typer.Option(show_default="all", help="Only the models with this in their name.")] = "",
) -> None:
    """Time one rank's work on this GPU, and project a prompt of a million tokens on 8 and 64 GPUs."""
    models = [model for model in MODELS if match in model.name]
    if not models:
        _refuse(f"no model has {match!r} in its name: use part of {', '.join(model.name for model in MODELS)}")
    device, hardware = _gpu()
    settings = [Setting(model, cluster, TOKENS, device) for model in models for cluster in CLUSTERS]
    compile_together(settings)
    if results := _measure_all(settings):
        typer.echo(markdown(results, hardware))
    if len(results) < len(settings):
        raise typer.Exit(1)
