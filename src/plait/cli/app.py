"""Gathers the commands, and turns whatever they raise into one line and an exit status."""

import sys
from collections.abc import Sequence

import typer

from plait.cli.bench import bench
from plait.cli.common import CommandError, first_line
from plait.cli.demo.command import demo
from plait.cli.doctor import doctor
from plait.cli.generate import generate
from plait.cli.warmup import warmup
from plait.core.backend import is_switched_on
from plait.core.errors import BackendError, InputError

app = typer.Typer(
    help="Inference kernels for hybrid LLMs.",
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (demo, generate, warmup, doctor, bench):
    app.command()(command)


def _explain(error: Exception) -> str:
    if hasattr(error, "format_message"):  # a usage error; Typer's versions keep the class in different places
        return f"{' '.join(error.format_message().split())} (see --help)"
    if isinstance(error, CommandError | InputError | BackendError | NotImplementedError | OSError):
        return first_line(error)
    return f"{type(error).__name__}: {first_line(error)} (PLAIT_TRACEBACK=1 shows where)"


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status."""
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        return app(list(arguments) or ["--help"], prog_name="plait", standalone_mode=False) or 0
    except Exception as error:
        if is_switched_on("PLAIT_TRACEBACK"):
            raise
        print(f"plait: error: {_explain(error)}", file=sys.stderr)
        return getattr(error, "exit_code", 1)
