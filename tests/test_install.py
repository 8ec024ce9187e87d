"""An installed copy runs the demo away from the checkout. Its dependencies are this environment's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import needs_package_index

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip"]

pytestmark = needs_package_index


def run(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree's packaged files, less those that git ignores, as a commit of their own."""
    repository = tmp_path / "repository"
    shutil.copytree(ROOT / "src", repository / "src")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
    run(*git, "init")
    run(*git, "add", ".")
    run(*git, "commit", "--no-gpg-sign", "--message", "Snapshot")
    return repository


def wheel(repository):
    run(sys.executable, "-m", "build", repository)  # by way of the source distribution
    return next((repository / "dist").glob("*.whl"))


def git_url(repository):
    return f"git+{repository.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_an_installed_copy_runs_the_demo(source, repository, tmp_path):
    site = tmp_path / "site"
    run(*PIP, "install", "--no-deps", "--target", site, source(repository))
    modules = [{path.relative_to(base) for path in base.glob("plait/**/*.py")} for base in (site, repository / "src")]
    assert modules[0] == modules[1]
    assert (site / "plait" / "py.typed").exists()
    shutil.rmtree(repository)

    settings = {
        name: value for name, value in os.environ.items() if not name.startswith(("PLAIT_", "TRITON_INTERPRET"))
    }
    elsewhere = {"cwd": tmp_path, "env": settings | {"PYTHONPATH": str(site)}}
    found = run(
        sys.executable, "-c", "from importlib.util import find_spec; print(find_spec('plait').origin)", **elsewhere
    )
    assert Path(found.strip()).is_relative_to(site)
    assert "All match" in run(site / "bin" / "plait", "demo", **elsewhere)
