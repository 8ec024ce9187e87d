"""Runs Python outside Triton's interpreter, which this process may be in."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python(*arguments, **overrides):
    """`overrides` are environment variables. The process must succeed."""
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    path = [str(ROOT / "src"), *filter(None, [settings.get("PYTHONPATH")])]
    settings |= {"PYTHONPATH": os.pathsep.join(path), **overrides}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
