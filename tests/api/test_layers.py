"""Imports point one way, as docs/architecture.md says."""

import ast
from pathlib import Path

import plait

SOURCE = Path(plait.__file__).parent
FAMILIES = {"softmax", "delta", "residual"}
# A package may import those of earlier rows.
LAYERS = ({"core"}, FAMILIES, {"distributed"}, {"compat"}, {"startup"}, {"hosts"}, {"bench"}, {"cli"})
# The reference shares the values that its callers pass, and no arithmetic.
REFERENCE_MAY_IMPORT = {"plait.delta.options", "plait.delta.calls"}


def imports(package):
    """(file, module) for each import of another part of plait, in functions too."""
    for path in (SOURCE / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{path} has a relative import"
                modules = [f"plait.{alias.name}" for alias in node.names] if node.module == "plait" else [node.module]
            for module in modules:
                if f"{module}.".startswith("plait.") and not f"{module}.".startswith(f"plait.{package}."):
                    yield str(path.relative_to(SOURCE)), module


def test_every_package_has_its_place():
    assert {path.parent.name for path in SOURCE.glob("*/__init__.py")} == {"reference"}.union(*LAYERS)


def test_imports_point_one_way():
    below, wrong = set(), []
    for layer in LAYERS:
        allowed = below | {"", *plait.__all__} if below >= FAMILIES else below  # `plait` itself imports the families
        for package in layer:
            checkers = {"reference"} if package in ("bench", "cli") else set()
            for file, module in imports(package):
                if f"{module}.".split(".")[1] not in allowed | checkers:
                    wrong.append((file, module))
        below = below | layer
    assert not wrong


def test_the_reference_shares_no_code_with_what_it_checks():
    assert {module for _, module in imports("reference")} <= REFERENCE_MAY_IMPORT
