import os
import subprocess
import sys

import pytest


@pytest.fixture
def python(pytestconfig):
    """Runs outside Triton's interpreter."""

    def run(*arguments, **overrides):
        settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
        path = [str(pytestconfig.rootpath / "src"), *filter(None, [settings.get("PYTHONPATH")])]
        settings |= {"PYTHONPATH": os.pathsep.join(path), **overrides}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=pytestconfig.rootpath, env=settings, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done

    return run
