"""Where in the user's model a node came from."""

import contextlib
import linecache
import os
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn
from torch.fx import Node

from torchtailor._torch.export import in_autograd_function

_TORCH = str(Path(torch.__file__).parent)
_NOT_THE_USERS = (_TORCH + os.sep, str(Path(__file__).parents[1]) + os.sep, contextlib.__file__, "<")


class ModuleCall(NamedTuple):
    path: str
    """The `named_modules()` name, relative to the exported module."""
    call: int
    """0 for the module's first call."""


class Origin(NamedTuple):
    calls: tuple[ModuleCall, ...] = ()
    """The modules that were running, outermost first, without the exported one."""
    source: str = ""
    """`file:line: code` of the innermost frame outside torch; empty for a model made only of torch's."""


def origin(node: Node) -> Origin:
    """Works on any graph: `export` records it, and others have at most torch's own metadata."""
    if isinstance(known := node.meta.get("origin"), Origin):
        return known
    stack = node.meta.get("nn_module_stack") or {}
    calls = [ModuleCall(path, int(key.partition("@")[2] or 0)) for key, (path, _) in stack.items() if path]
    if not calls and node.op == "call_module":
        calls = [ModuleCall(str(node.target), 0)]
    lines = [line.strip() for line in (node.stack_trace or "").splitlines() if line.strip(" ^~")]
    return Origin(tuple(calls), ": ".join(lines[-2:]))


def module_path(node: Node) -> str:
    """The innermost module, or "" for the root's own code."""
    calls = origin(node).calls
    return calls[-1].path if calls else ""


def user_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The first of `frames` that is outside torch and this package."""
    for frame, number in frames:
        file = frame.f_code.co_filename
        if file in ("<stdin>", "<string>") or not file.startswith(_NOT_THE_USERS):
            return f"{file}:{number}: {linecache.getline(file, number).strip()}".removesuffix(": ")
    return ""


class Locator:
    """Follows a model's forward pass, to give each node its `Origin`."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {id(module): path for path, module in model.named_modules()}
        self._calls: list[ModuleCall] = []
        self._counts: Counter[str] = Counter()
        self.entry: FrameType | None = None
        """The frame that called the model."""
        self.failures: dict[BaseException, str] = {}
        self.custom_backward: Origin | None = None
        """The first node inside a `torch.autograd.Function`."""

    @contextlib.contextmanager
    def inside(self, module: nn.Module) -> Iterator[None]:
        depth = len(self._calls)
        if path := self._paths.get(id(module)):
            self._calls.append(ModuleCall(path, self._counts[path]))
            self._counts[path] += 1
        try:
            yield
        except Exception as error:
            self.failures.setdefault(error, self._calls[-1].path if self._calls else "")
            raise
        finally:
            del self._calls[depth:]

    def mark(self, node: Node) -> None:
        frames, frame = [], sys._getframe().f_back
        while frame is not None and frame is not self.entry:
            frames.append((frame, frame.f_lineno))
            frame = frame.f_back
        node.meta["origin"] = found = Origin(tuple(self._calls), user_line(frames))
        if not self.custom_backward and in_autograd_function():
            self.custom_backward = found
