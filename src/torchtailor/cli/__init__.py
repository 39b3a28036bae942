"""The command line. Nothing here imports torch until a command needs it, so that `--help` is quick."""

import signal
from collections.abc import Sequence

__all__ = ["main"]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command, and exit. Without `arguments`, this process is the program."""
    if arguments is None and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        # Ctrl-C ends the process at once. A KeyboardInterrupt would wait for a solver to return, and torch's
        # imports and finalizers swallow it. Files are safe, since `write_text` holds the signal back.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    from torchtailor.cli.app import run

    run(arguments)
