"""The command line. Nothing here imports torch until a command needs it, so that `--help` is quick."""

from torchtailor.cli.app import main

__all__ = ["main"]
