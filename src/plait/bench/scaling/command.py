"""The command: checks and times each model on each cluster, and prints the tables."""

from collections.abc import Sequence
from typing import Annotated, NoReturn

import torch
import typer

from plait.bench.peers import installed_versions
from plait.bench.runner import summarize
from plait.bench.scaling.measure import compile_together, measure
from plait.bench.scaling.mixers import MIXERS
from plait.bench.scaling.setting import CLUSTERS, MODELS, TOKENS, Setting
from plait.bench.scaling.tables import Results, markdown


def _refuse(message: str) -> NoReturn:
    typer.echo(f"plait.bench.scaling: {message}", err=True)
    raise typer.Exit(2)


def _gpu() -> tuple[str, str]:
    """(the device, words for it and its software)"""
    if not torch.cuda.is_available():
        _refuse("timing needs a GPU, and PyTorch finds none: see `plait doctor`")
    triton = installed_versions().get("triton")
    return "cuda", f"{torch.cuda.get_device_name()} (PyTorch {torch.__version__}, Triton {triton})"


def _measure_all(settings: Sequence[Setting]) -> Results:
    """Leaves out a setting that fails, such as one that does not fit the GPU."""
    results = {}
    for setting in settings:
        label = f"{setting.model.name} on {setting.cluster.ranks} GPUs"
        try:
            results[setting] = {mixer: measure(mixer, setting) for mixer in MIXERS}
        except Exception as error:
            typer.echo(f"{label} failed: {summarize(f'{type(error).__name__}: {error}')}", err=True)
        else:
            typer.echo(f"{label}: checked and timed", err=True)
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
