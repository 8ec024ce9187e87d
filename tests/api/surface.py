"""Describes the public surface, a fact to a line, so that an addition changes no line that was there before.

`python -m tests.api.surface` prints the lines that surface.txt lacks.
"""

import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import typer

import plait
from plait.bench import FAMILIES
from plait.bench.model.hosted import HOSTED
from plait.bench.peers import PEERS
from plait.bench.scaling.command import scaling
from plait.cli.app import app
from plait.cli.bench import COMPILE
from plait.core.backend import BACKENDS
from plait.startup.task import HOSTS

LISTED = Path(__file__).with_name("surface.txt")
SOURCE = Path(plait.__file__).parent
MODULES = (
    "plait",
    "plait.bench",
    "plait.compat.fla",
    "plait.compat.flash_attn2",
    "plait.compat.flash_attn3",
    "plait.compat.flash_attn4",
    "plait.compat.sglang",
    "plait.distributed",
    "plait.hosts.transformers",
    "plait.reference",
)
# Only plait makes these, so their constructors are private. So are the members that are not named here.
RESULTS = {
    "plait.Drafts": (),
    "plait.Warmed": ("kernels", "compiled", "seconds"),
    "plait.bench.Benchmark": ("family", "name", "nbytes", "flops", "layers", "has", "build"),
    "plait.bench.Runnable": ("run", "check"),
}


def parameters(path, function):
    found = [parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"]
    for place, parameter in enumerate(found):
        kind = {parameter.POSITIONAL_OR_KEYWORD: f"{place}: ", parameter.POSITIONAL_ONLY: f"only {place}: "}
        yield f"{path}({kind.get(parameter.kind, '')}{parameter.replace(annotation=parameter.empty)})"


def _members(cls):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    return [name for name in dict.fromkeys([*fields, *vars(cls)]) if not name.startswith("_")]


def _describe(path, thing):
    if inspect.isclass(thing) and issubclass(thing, Exception):
        yield from (f"{path} is a {base.__name__}" for base in thing.__mro__[1:-2])
        return
    yield path
    if callable(thing) and path not in RESULTS:
        yield from parameters(path, thing)
    if inspect.isclass(thing):
        members = _members(thing)
        for name in RESULTS.get(path, members):
            if name in members:
                yield from _describe(f"{path}.{name}", getattr(thing, name, None))


def _command(path, command):
    yield path
    arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
    for parameter in command.params:
        names = [f"argument {arguments.index(parameter)}"] if parameter in arguments else parameter.opts
        default = getattr(parameter.default, "value", parameter.default)
        facts = ["required" if parameter.required else f"default {default!r}"]
        facts += ["flag"] * getattr(parameter, "is_flag", False)
        facts += ["repeats"] * (parameter.multiple or parameter.nargs == -1)
        for name in (*names, *parameter.secondary_opts):
            yield f"{path} {name}: {', '.join(facts)}"
            if isinstance(parameter.default, enum.Enum):
                yield from (f"{path} {name} takes {choice.value}" for choice in type(parameter.default))
    for name, inner in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", inner)


def _commands():
    yield from _command("$ plait", typer.main.get_command(app))
    alone = typer.Typer(add_completion=False)
    alone.command()(scaling)
    yield from _command("$ python -m plait.bench.scaling", typer.main.get_command(alone))


def _variables():
    """Those that stand alone in a string of the source."""
    text = "".join(path.read_text() for path in SOURCE.rglob("*.py"))
    return sorted(set(re.findall(r"""["'](PLAIT_[A-Z0-9_]+)["']""", text)))


def current():
    lines = []
    for name in MODULES:
        module = importlib.import_module(name)
        for member in module.__all__:
            lines += _describe(f"{name}.{member}", getattr(module, member))
    lines += _commands()
    choices = {
        "variable": _variables(),
        "backend": BACKENDS,
        "host": HOSTS,
        "benchmark family": (*FAMILIES, *(run.family for run in HOSTED), COMPILE),
        "peer": PEERS,
    }
    return list(dict.fromkeys(lines + [f"{kind} {name}" for kind, names in choices.items() for name in names]))


def listed():
    return [line for line in LISTED.read_text().splitlines() if line and not line.startswith("#")]


if __name__ == "__main__":
    known = set(listed())
    print(*(line for line in current() if line not in known), sep="\n")
