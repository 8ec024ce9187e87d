"""`python -m plait.bench.scaling`"""

import typer

from plait.bench.scaling.command import scaling

if __name__ == "__main__":
    typer.run(scaling)
