"""The module that `apply` returns."""

import inspect
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from torchtailor._torch.export import storage_key
from torchtailor._torch.portable import Pickled
from torchtailor._torch.splitting import MovesWithOriginal, share_tables
from torchtailor.errors import PlanError
from torchtailor.passes.split.backends import CompiledPart, Target
from torchtailor.passes.split.callers import ExportedCaller, GraphCaller
from torchtailor.passes.split.capture import ModelGraph
from torchtailor.passes.split.stitching import Cut, part_modules, wire
from torchtailor.passes.split.variants import Variants
from torchtailor.runtime import threads
from torchtailor.trace.nesting import tensors_inside


class SplitModule(MovesWithOriginal):
    """Runs its children, the parts, in order. A child that is replaced is used from then on."""

    _wiring: GraphModule

    def __init__(
        self, captured: ModelGraph, cut: Cut, target: Target | None, *, is_variant: bool = False
    ) -> None:
        """A variant is called only with the sizes that it was made for."""
        super().__init__()
        compiled = target is not None
        try:
            graphs = part_modules(captured.root, captured.fx, cut.parts)
            graph, held = wire(captured.root, captured.fx, cut.parts)
        except KeyError as error:
            raise PlanError(f"The plan is damaged: its parts do not provide the node {error}.") from None
        parts: dict[str, nn.Module] = dict(graphs)
        for part in cut.parts:
            if target and part.accelerated:
                parts[part.name] = CompiledPart(graphs[part.name], part, target, captured.home)
        for name, value in (*parts.items(), *held.items()):
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)
        self.training = captured.model.training
        # Outside the tables, so that the parts are the only children.
        vars(self)["_wiring"] = GraphModule(nn.Module(), Graph())
        share_tables(self, self._wiring)
        self._wiring.graph = graph
        self._caller = (ExportedCaller if captured.exported else GraphCaller)(captured, cut, compiled)
        self._variants = (
            Variants(captured, cut, parts, target) if captured.exported and not is_variant else None
        )
        self._gradients = cut.gradients and not compiled
        self._inputs_must_be_apart = compiled and cut.writes_inputs
        vars(self)["forward"] = _Forward(self)

    @property
    def graph(self) -> Graph:
        """The graph that calls the parts."""
        return self._wiring.graph

    def _original(self) -> nn.Module:
        return self._caller.model

    def _after_moving(self) -> None:
        if isinstance(self._caller, GraphCaller):
            self._caller.note_weights()

    def _serving(self, args: Any, kwargs: Any) -> "SplitModule":
        """The module whose parts run for this call."""
        caller = self._caller
        return caller.serving(self, args, kwargs)[0] if isinstance(caller, ExportedCaller) else self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wiring": Pickled(self._wiring)}

    def __copy__(self) -> "SplitModule":
        copied = object.__new__(type(self))
        vars(copied).update(vars(self), forward=_Forward(copied))
        return copied

    def _run_parts(self, *args: Any, **kwargs: Any) -> Any:
        if self._inputs_must_be_apart and share_memory(tensors_inside((args, kwargs))):
            raise PlanError(
                "Two inputs share memory and the model writes to its inputs, which a back end with copies "
                "of them would get wrong. Clone them first."
            )
        share_tables(self, self._wiring)  # Again, for copies.
        with torch.set_grad_enabled(torch.is_grad_enabled() and self._gradients):
            return self._wiring.forward(*args, **kwargs)


class _Forward:
    """A `forward` that shows the original's signature."""

    def __init__(self, split: SplitModule) -> None:
        self._split = split

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._split._caller.model.forward)

    @property
    def __code__(self) -> CodeType:
        """The code object that `torch.export` reads from a `forward`."""
        return type(self).__call__.__code__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with threads.together():
            return self._split._caller(self._split, args, kwargs)


def share_memory(tensors: list[Tensor]) -> bool:
    return len(set(map(storage_key, tensors))) < len(tensors)
