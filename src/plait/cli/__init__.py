"""The `plait` command. A command imports what is slow to load only when it runs."""

from plait.cli.app import main

__all__ = ["main"]
