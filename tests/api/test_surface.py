"""What docs/api.md promises: the public names stay, and nothing becomes public by accident."""

import ast
import importlib
import inspect
import pickle
import pkgutil
import re
import typing
from pathlib import Path

import pytest

import plait
from plait.core.backend import is_switched_on
from tests.api import surface

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for pattern in ("README.md", "docs/*.md", "examples/*.py")
    for page in sorted(ROOT.glob(pattern))
    if not page.match("*kernel*.md")  # the guide to adding one is about plait's own code
]


@pytest.fixture(scope="module")
def current():
    return surface.current()


def public_things():
    for name in surface.MODULES:
        module = importlib.import_module(name)
        yield from ((f"{name}.{member}", getattr(module, member)) for member in module.__all__)


def test_nothing_public_is_removed_or_changed(current):
    lost = [line for line in surface.listed() if line not in current]
    assert not lost, "Programs rely on these, so restore them:\n" + "\n".join(lost)


def test_all_that_is_public_is_listed(current):
    listed = set(surface.listed())
    new = [line for line in current if line not in listed]
    assert not new, f"If these are to stay for good, add them to {surface.LISTED.name}:\n" + "\n".join(new)


def test_every_drop_in_module_and_host_is_listed():
    for package in ("compat", "hosts"):
        for found in pkgutil.iter_modules([str(surface.SOURCE / package)], f"plait.{package}."):
            if "._" not in found.name:
                assert found.name in surface.MODULES or importlib.import_module(found.name).__all__ == []


def _classes_in(annotation):
    if inspect.isclass(annotation):
        yield annotation
    for inner in annotation if isinstance(annotation, list) else typing.get_args(annotation):
        yield from _classes_in(inner)


def test_the_types_in_public_signatures_are_public():
    things = dict(public_things())
    for path, thing in things.items():
        functions = [thing]
        if inspect.isclass(thing):
            functions += [getattr(thing, name, None) for name in surface.RESULTS.get(path, ("__init__", *vars(thing)))]
        for function in filter(inspect.isfunction, functions):
            if function.__name__ == "__init__" or not function.__name__.startswith("_"):
                for cls in _classes_in(list(inspect.get_annotations(function).values())):
                    assert not cls.__module__.startswith("plait") or cls in things.values(), (path, cls)


def test_the_package_shows_its_public_names_and_no_others():
    shown = {name for name in dir(plait) if not name.startswith("__")}
    assert shown == {*plait.__all__, "distributed", "reference"}
    for name in ("distributed", "reference"):
        assert plait.__getattr__(name).__name__ == f"plait.{name}"  # as if nothing had imported it yet


def test_the_version_is_the_distributions():
    assert f'\nversion = "{plait.__version__}"\n' in (ROOT / "pyproject.toml").read_text()


@pytest.mark.parametrize("error", [plait.InputError, plait.BackendError, plait.FallbackWarning])
def test_errors_go_by_their_public_names(error):
    assert error.__module__ == "plait"
    assert type(pickle.loads(pickle.dumps(error("message")))) is error


@pytest.mark.parametrize("value", ["", "0", "false", "False", "no", "OFF", "1", "true"])
def test_a_switch_that_says_off_is_off(value, monkeypatch):
    monkeypatch.setenv("PLAIT_PEER_BUFFERS", value)
    assert is_switched_on("PLAIT_PEER_BUFFERS") == (value in ("1", "true"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs_import_only_what_is_public(page):
    public, text = {path for path, _ in public_things()} | set(surface.MODULES), page.read_text()
    for module, names in re.findall(r"from (plait[\w.]*) import (\w+(?:, \w+)*)", text):
        assert {f"{module}.{name}" for name in names.split(", ")} <= public
    assert not re.findall(r"(?<![\w.])plait\.(?:core|softmax|delta|residual|startup|cli)\.[\w.]+", text)


def test_the_signatures_in_the_docs_are_the_codes():
    checked = set()
    for page in (*ROOT.glob("docs/api*.md"), *ROOT.glob("docs/distributed*.md")):
        module = plait.distributed if page.name.startswith("distributed") else plait
        for name, shown in re.findall(r"^ *(\w+)\(([^*\n]*\*, (?:[^()]|\(\))*)\)", page.read_text(), re.MULTILINE):
            signature = inspect.signature(getattr(module, name))
            bare = inspect.Signature([each.replace(annotation=each.empty) for each in signature.parameters.values()])
            documented, real = (ast.unparse(ast.parse(f"def f{text}: ...")) for text in (f"({shown})", bare))
            assert documented == real, (page.name, name)
            checked.add(name)
    assert {"delta_prefill", "ResidualBank", "Sharding"} <= checked
