"""`plait bench`: times plait beside its peers, or shows the results of earlier runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

if TYPE_CHECKING:
    from plait.bench.results import Results

DEFAULT_JSON = Path("plait-bench.json")
COMPILE = "compile"
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _refuse(message: str) -> NoReturn:
    typer.echo(f"plait bench: {message}", err=True)
    raise typer.Exit(2)


def _require_known(kind: str, names: Sequence[str], known: Sequence[str]) -> None:
    for name in names:
        if name not in known:
            _refuse(f"there is no {kind} {name!r}: use one of {', '.join(known)}")


def _run(families: Sequence[str], peers: str | None, matches: Sequence[str], with_plait: bool, path: Path) -> "Results":
    from plait.bench.catalogue import FAMILIES, cases
    from plait.bench.model.configs import MODELS
    from plait.bench.model.hosted import HOSTED
    from plait.bench.peers import PEERS, PLAIT
    from plait.bench.suite import has_gpu, run_suite

    known = list(dict.fromkeys((*FAMILIES, *(run.family for run in HOSTED), COMPILE)))
    families = list(dict.fromkeys(families or known))
    _require_known("family", families, known)
    names = list(PEERS) if peers is None else list(dict.fromkeys(name.strip() for name in peers.split(",")))
    _require_known("peer", names, (*PEERS, "none"))
    names = [name for name in names if name != "none"]
    timed = [case for family in families if family in FAMILIES for case in cases(family)]
    hosted = [run for run in HOSTED if run.family in families]
    models = MODELS if COMPILE in families else {}
    for match in matches:
        if not any(match in name for name in (*(case.name for case in timed), *(run.name for run in hosted), *models)):
            _refuse(f"no case of {', '.join(families)} has {match!r} in its name: change or drop --match")

    def wanted(name: str) -> bool:
        return not matches or any(match in name for match in matches)

    chosen = [case for case in timed if wanted(case.name)]
    models = {name: model for name, model in models.items() if with_plait and wanted(name)}
    hosted = [run for run in hosted if wanted(run.name) and (with_plait or run.contender != PLAIT)]
    if not with_plait and not hosted and not any(case.has(name) for case in chosen for name in names):
        _refuse("--peers-only leaves nothing to time: choose a peer that has a kernel for these cases")
    if not has_gpu():
        _refuse(
            "timing needs a GPU, and PyTorch finds none: see `plait doctor`, or print saved results with --show FILE"
        )
    return run_suite(chosen, models, names, path, with_plait=with_plait, hosted=hosted)


def _load(files: Sequence[str]) -> "Results":
    from plait.bench.results import ResultsError, load

    if not files:
        _refuse("--show needs a file: pass the JSON that a run wrote")
    try:
        return load([Path(file) for file in files])
    except ResultsError as error:
        _refuse(str(error))


def bench(
    targets: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[FAMILY]...",
            show_default="all",
            help="gdn-prefill, kda-prefill, decode, replay, step, verify, host, residual, residual-forms, "
            "residual-pass, attention, packed-attention, paged-prefill, paged-decode, latent-decode, model, "
            "model-parts, model-compiled or compile.",
        ),
    ] = None,
    peers: Annotated[
        str | None,
        typer.Option(show_default="all that are installed", help="Peers to time, as in sglang,cudnn; or none."),
    ] = None,
    peers_only: Annotated[bool, typer.Option("--peers-only", help="Time the peers, but not plait.")] = False,
    match: Annotated[
        list[str] | None, typer.Option(help="Only the cases with this in their name. Repeat it to add more.")
    ] = None,
    json: Annotated[Path | None, typer.Option(show_default=str(DEFAULT_JSON), help="Where the results go.")] = None,
    plot: Annotated[Path | None, typer.Option(show_default="beside the JSON", help="A PNG, SVG or PDF file.")] = None,
    show: Annotated[
        bool, typer.Option("--show", help="Time nothing: merge, print and plot the JSON files given as arguments.")
    ] = False,
    summary: Annotated[
        bool, typer.Option("--summary", help="Print each family's times in one table, with recorded ones starred.")
    ] = False,
) -> None:
    """Check and time plait's kernels on the GPU, beside the peers that are installed."""
    from plait.bench.plot import draw
    from plait.bench.report import markdown

    path = json or DEFAULT_JSON
    plot = plot or path.parent / f"{path.stem}.png"
    if plot.suffix not in PLOT_SUFFIXES:
        _refuse(f"--plot is {plot}, but must end in {', '.join(PLOT_SUFFIXES)}")
    if show and (peers is not None or peers_only or match):
        _refuse("--show prints whole files: drop --peers, --peers-only and --match")
    try:
        results = _load(targets or []) if show else _run(targets or [], peers, match or [], not peers_only, path)
        typer.echo(markdown(results, summary))
        if show and json:
            results.save(json)
        plot.parent.mkdir(parents=True, exist_ok=True)
        draw(results).savefig(plot)
    except OSError as error:
        _refuse(f"cannot write the results ({error}): choose another place with --json or --plot")
    typer.echo(f"Wrote {plot}" if show and not json else f"Wrote {path} and {plot}", err=True)
    if not show and (failures := results.plait_failures()):
        typer.echo(
            f"plait bench: plait was wrong or failed on {failures} of the cases: see the notes under the tables",
            err=True,
        )
        raise typer.Exit(1)
