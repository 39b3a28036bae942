"""Keeps the warnings and log lines that a user cannot act on off the terminal.

No list of messages would stay complete, so the stack decides. A library's complaint about a call is of use
only to whoever made that call: the nearest frame outside the libraries. If that is ours, as when we build a
model from a config and run it, the user has nothing to change.
"""

import contextlib
import itertools
import logging
import os
import site
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from types import FrameType
from unittest import mock

from torchtailor.cli.streams import tell

# What these say is about the user's connection, login or config, whoever calls them.
_ABOUT_THE_REQUEST = ("huggingface_hub.", "transformers.configuration_utils")
_FROM_CPP = "(Triggered internally at"


@contextlib.contextmanager
def only_useful_warnings() -> Iterator[None]:
    """Show warnings in one line each, and drop the noise. With Python's `-W`, nothing is dropped."""
    folders = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    libraries = tuple(map(os.path.realpath, folders))
    usual_filter = logging.Logger.filter

    def show(message: Warning | str, *_: object, **__: object) -> None:
        frames = _callers()
        # A kernel that we call has no frame of its own.
        is_ours = _is_ours(frames[0]) and _FROM_CPP not in str(message)
        if is_ours or sys.warnoptions or _concerns_user(frames, libraries):
            tell(f"Warning: {message}")

    def log_filter(logger: logging.Logger, record: logging.LogRecord) -> logging.LogRecord | bool:
        # Below the level of a warning, a record gets this far only if someone asked for it.
        is_judged = record.levelno == logging.WARNING and not sys.warnoptions
        return (not is_judged or _concerns_user(_callers(), libraries)) and usual_filter(logger, record)

    # Libraries make their own handlers as they are imported, so a filter on the root's would miss them.
    with warnings.catch_warnings(), mock.patch.object(logging.Logger, "filter", log_filter):
        warnings.showwarning = show
        yield


def _callers() -> list[FrameType]:
    """Return the stack from the code that warned, outwards."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    plumbing = (__name__, "warnings", "_py_warnings", "logging")
    return list(itertools.dropwhile(lambda frame: _module(frame) in plumbing, frames)) or [sys._getframe()]


def _concerns_user(frames: list[FrameType], libraries: tuple[str, ...]) -> bool:
    for frame in frames:
        module, file = _module(frame), frame.f_code.co_filename
        is_library = file.startswith("<") or os.path.realpath(file).startswith(libraries)
        if _is_ours(frame) or module.startswith("importlib"):
            return False
        if module.startswith(_ABOUT_THE_REQUEST) or not is_library:
            return True
    return False


def _is_ours(frame: FrameType) -> bool:
    return _module(frame).partition(".")[0] == "torchtailor"


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))
