"""What the searches for inference and for training share: the graphs of a survey's calls."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch

from torchtailor.graph.export import ExportError
from torchtailor.passes.chunk.capture import Captured, Request, capture, opaque_calls
from torchtailor.passes.chunk.survey import Seen, Survey
from torchtailor.passes.progress import Progress
from torchtailor.records.chunk import Recipe, Rewrite

MOST_OPS_INLINED = 800
"""Beyond this, submodules that are blocks in their own right are called by a graph and not copied into it."""
_MOST_OPS = 6000
_BLOCK_HEIGHT = 2


def is_block(seen: Seen) -> bool:
    return seen.height >= _BLOCK_HEIGHT


class Owners:
    def __init__(self, survey: Survey, progress: Progress, *, loss_only: bool = False) -> None:
        self.survey, self._progress, self._loss_only = survey, progress, loss_only
        self.refusals: dict[str, str] = {}
        """Why modules have no graph, by name."""
        self._graphs: dict[tuple[Seen, tuple[str, ...]], Captured | None] = {}
        self._failed: list[tuple[Request, ExportError]] = []

    def graph(self, seen: Seen, opaque: Iterable[Seen] = ()) -> Captured | None:
        """The call's graph. Submodules that do not export become opaque too."""
        names = {id(module): path for path, module in seen.module.named_modules()}
        paths = tuple(sorted({names[id(call.module)] for call in opaque if names.get(id(call.module))}))
        if (seen, paths) not in self._graphs:
            self._graphs[seen, paths] = self._capture(seen, paths)
        return self._graphs[seen, paths]

    def _capture(self, seen: Seen, opaque: Sequence[str]) -> Captured | None:
        if seen.around_hooks or seen.arguments is None or seen.result is None:
            return None
        call = seen.arguments, seen.modes, torch.device("cpu"), seen.flags
        request = Request.of(seen.module, call, opaque, self._loss_only and seen is self.survey.root)
        called = [child for _, child in opaque_calls(seen, request.opaque)]
        if len(seen.ops) - sum(len(child.ops) for child in called) > _MOST_OPS:
            return None
        hidden = {inner for child in called for inner in child.walk() if inner is not child}
        if any(each.result is None for each in seen.walk() if each not in hidden):
            self.refusals[seen.path] = "it passes sparse, nested or quantised tensors"
            return None
        try:
            return self._export(seen, request)
        except ExportError as error:
            if error.module and error.module not in request.opaque:
                return self._capture(seen, (*request.opaque, error.module))
            self.refusals[seen.path] = str(error).splitlines()[0].rstrip(".").removeprefix("Cannot export ")
            return None

    def _export(self, seen: Seen, request: Request) -> Captured:
        for failed, error in self._failed:
            if failed == request:
                raise error
        self._progress.tell(f"chunking {seen.path or type(seen.module).__name__}")
        try:
            return capture(seen.module, request, seen)
        except ExportError as error:
            self._failed.append((request, error.with_traceback(None)))
            raise

    def rewrites(self, chosen: dict[Seen, Recipe]) -> tuple[Rewrite, ...]:
        """Calls of one module that look alike get the tightest recipe. Its other calls are left alone."""
        recipes: dict[tuple[str, str], Recipe] = {}
        for seen, recipe in sorted(chosen.items(), key=lambda pair: -pair[1].allowance):
            recipes[seen.path, recipe.call] = recipe
        paths = {seen.path for seen in chosen}
        groups: dict[Recipe, dict[str, None]] = defaultdict(dict)
        for seen in self.survey.root.walk():
            if seen.path in paths and seen.arguments and not seen.around_hooks:
                alone = blank_recipe(seen, max(self.rise(seen), 0))
                groups[recipes.setdefault((seen.path, alone.call), alone)][seen.path] = None
        return tuple(Rewrite(tuple(modules), recipe) for recipe, modules in groups.items())

    def rise(self, seen: Seen) -> int:
        levels = self.survey.levels
        return max(levels[seen.events.start : seen.events.stop + 1], default=0) - levels[seen.events.start]


def blank_recipe(seen: Seen, allowance: int) -> Recipe:
    arguments = seen.arguments
    return Recipe(
        arguments.digest if arguments else "", arguments.nbytes if arguments else 0, allowance, None
    )


def recipe_for(seen: Seen, captured: Captured, allowance: int, **details: object) -> Recipe:
    graph = {"graph": captured.scene.digest, "opaque": captured.request.opaque}
    return dataclasses.replace(blank_recipe(seen, allowance), **graph, **details)  # type: ignore[arg-type]
