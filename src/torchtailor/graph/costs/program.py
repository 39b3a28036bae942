"""Runs a program of named parts on ghosts, and notes what each part takes, returns and differentiates."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor, nn

from torchtailor._torch.autograd import accumulated_leaf, next_node_number, node_number
from torchtailor._torch.costs import tree_map_only
from torchtailor._torch.dispatch import current_handler
from torchtailor.profiling.step import own_loss
from torchtailor.trace.attribution import Part
from torchtailor.trace.layout import Layout
from torchtailor.trace.ledger import Block
from torchtailor.trace.nesting import tensors_inside
from torchtailor.trace.recorder import Recorder


def recorder() -> Recorder:
    return cast(Recorder, current_handler())


@dataclass
class Boundary:
    """The storages that cross into and out of a part."""

    inputs: set[Block] = field(default_factory=set)
    outputs: set[Block] = field(default_factory=set)
    input_gradients: set[Block] = field(default_factory=set)
    weight_gradients: set[Block] = field(default_factory=set)


class Program(Part):
    """Subclasses implement `execute`, and pass each of their parts through `run_part`."""

    def __init__(self, descriptions: dict[str, str], note: Callable[[str, Boundary], None]) -> None:
        """`note` gets each part's boundary. A trace would undo our writing them to an attribute."""
        super().__init__("the call")
        self.parts = nn.Module()
        # Not `add_module`, which refuses names such as "to".
        self.parts._modules.update({name: Part(text) for name, text in descriptions.items()})
        self._note = note
        self._weight_views: set[Any] = set()

    def execute(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:  # type: ignore[override]
        """Returns a scalar whose backward starts at the outputs."""
        self._outputs = [
            self.execute(*as_activations((args, kwargs)))
        ]  # held, so that every branch keeps what it saved
        loss = own_loss(self._outputs[0])
        roots = tensors_inside(self._outputs[0]) if loss is None else [loss]
        wanted = (root for root in roots if root.requires_grad)
        seed: Tensor = _Seed.apply(torch.zeros((), requires_grad=True), *wanted)
        return seed

    def run_part(self, name: str, work: Callable[[], Any], inputs: Iterable[Tensor]) -> Any:
        boundary = Boundary(inputs=set(recorder().blocks_of(inputs)))
        first_node = next_node_number()
        result = self.parts._modules[name](work)  # type: ignore[misc]
        outputs = tensors_inside(result)
        boundary.outputs.update(recorder().blocks_of(outputs))
        self._watch_gradients(outputs, first_node, boundary)
        for output in outputs:
            if output.grad_fn and all(block.kind == "parameters" for block in recorder().blocks_of([output])):
                self._weight_views.add(output.grad_fn)
        self._note(name, boundary)
        return result

    def _watch_gradients(self, outputs: list[Tensor], first_node: int, boundary: Boundary) -> None:
        """Hook the part's autograd nodes that lead out of it."""

        def is_inside(node: Any) -> bool:
            return node is not None and accumulated_leaf(node) is None and node_number(node) >= first_node

        pending = [output.grad_fn for output in outputs if is_inside(output.grad_fn)]
        seen = set(pending)
        while pending:
            node: Any = pending.pop()
            exits = {}
            for index, (target, _) in enumerate(node.next_functions):
                if not is_inside(target):
                    is_weight = target in self._weight_views or isinstance(
                        accumulated_leaf(target), nn.Parameter
                    )
                    exits[index] = boundary.weight_gradients if is_weight else boundary.input_gradients
                elif target not in seen:
                    seen.add(target)
                    pending.append(target)
            node.register_hook(lambda gradients, _, exits=exits: _collect(gradients, exits))


def _collect(gradients: tuple[Tensor | None, ...], exits: dict[int, set[Block]]) -> None:
    for index, found in exits.items():
        if (gradient := gradients[index]) is not None:
            found.update(recorder().blocks_of([gradient]))


class _Seed(torch.autograd.Function):
    """Gives each output a dense gradient, as a later op would. A sum's would be one number, expanded."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, *outputs: Tensor) -> Tensor:
        context.layouts = [Layout.of(output) for output in outputs]
        return anchor.clone()

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, *(_dense_like(layout) for layout in context.layouts)


def _dense_like(layout: Layout) -> Tensor:
    order = sorted(range(len(layout.shape)), key=lambda dim: -layout.stride[dim] or -math.inf)
    return torch.empty_permuted(layout.shape, order, dtype=layout.dtype).normal_()  # random, and so unknown


class FromEarlierOp(torch.autograd.Function):
    """The same storage as the result of an op: unlike a leaf, that may be changed in place."""

    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        return leaf.detach()

    @staticmethod
    def backward(context: Any, _: Tensor) -> None:
        return None


def as_activations(inputs: Any) -> Any:
    """Make the inputs that need a gradient look as they would in the middle of a model."""
    made: dict[int, Tensor] = {}

    def convert(tensor: Tensor) -> Tensor:
        if not tensor.requires_grad or isinstance(tensor, nn.Parameter):
            return tensor
        if id(tensor) not in made:
            made[id(tensor)] = FromEarlierOp.apply(tensor)
        return made[id(tensor)]

    return tree_map_only(Tensor, convert, inputs)
