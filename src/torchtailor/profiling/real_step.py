"""One step on real tensors, which can be run again and again."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchtailor._torch.autograd import accumulated_leaf
from torchtailor.errors import InputError
from torchtailor.profiling.isolation import outside_autocast
from torchtailor.profiling.real_run import Snapshot, Swap, allocator_peak, held_by_libraries, restored
from torchtailor.profiling.step import Step
from torchtailor.records.profile import Phase, Phases
from torchtailor.trace.nesting import tensors_inside
from torchtailor.trace.timeline import Timeline, clock_of


class RealStep:
    def __init__(self, step: Step, place: torch.device) -> None:
        self._step, self._place = step, place
        self.phase: Phase = "forward"
        self._lasting_inputs: set[int] | None = None
        self.optimizer: torch.optim.Optimizer | None = None
        self._outside_leaves: list[tuple[Tensor, Tensor | None]] | None = None

    @contextlib.contextmanager
    def ready(self) -> Iterator[None]:
        """The step can run inside the block. After it, the model and the inputs are as they were."""
        step = self._step
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(outside_autocast(self._place.type))
            stack.enter_context(restored(step.model))
            given = Snapshot(step.args, step.kwargs)
            stack.enter_context(given.kept())
            if any(tensor.is_meta for tensor in given.tensors):
                raise InputError("measure really runs the model, so it needs real inputs, not `meta` ones.")
            self._inputs = Snapshot(*given.roots)  # of the detached tensors, so that rewinding keeps them
            stack.callback(self._restore_outside_leaves)
            stack.enter_context(torch.set_grad_enabled(step.train))
            step.set_mode()
            self.optimizer = step.make_optimizer()
            self._parameters = list(step.model.parameters())
            yield

    def run(self, begin: Callable[[Phase], None] = lambda phase: None) -> None:
        def enter(phase: Phase) -> None:
            self.phase = phase
            begin(phase)

        for _ in range(self._step.accumulate):
            enter("forward")
            loss = self._forward()
            if loss is not None:
                self._shield_outside_leaves(loss)
                enter("backward")
                loss.backward()
            del loss
        if self.optimizer is not None:
            enter("optimizer")
            self.optimizer.step()
        for leaf in self._parameters if self._step.train else ():
            leaf.grad = None

    def _forward(self) -> Tensor | None:
        step, (args, kwargs) = self._step, self._inputs.roots
        with torch.autocast(self._place.type, step.autocast) if step.autocast else contextlib.nullcontext():
            output = step.model(*args, **kwargs)
            return step.scalar_loss(output) if step.train else None

    def rewind(self) -> None:
        """Call after each run."""
        if self._lasting_inputs is None:
            self._lasting_inputs = Swap(lambda tensor: tensor).apply(self._inputs.roots)
        self._inputs.rewind_containers()
        self._inputs.rewind_tensors()
        for leaf, _ in self._outside_leaves or ():
            leaf.grad = None

    def times(self, repeat: int) -> list[Phases[float]]:
        """Of steps that follow each other as in a loop: a GPU is waited for only at the end."""
        timeline = Timeline(clock_of(self._place))
        for index in range(repeat):
            self.run(lambda phase: timeline.charge((index, phase)))  # noqa: B023 (it is called at once)
            timeline.charge(None)
            self.rewind()
        seconds = timeline.read().by_account
        return [
            Phases(seconds[index, "forward"], seconds[index, "backward"], seconds[index, "optimizer"])
            for index in range(repeat)
        ]

    def peak(self) -> int:
        """The allocator's, with all that the step finds in place."""
        model = self._step.model
        state = tensors_inside(list(self.optimizer.state.values())) if self.optimizer else []
        attributes = (value for module in model.modules() for value in vars(module).values())
        held = (value for value in attributes if isinstance(value, Tensor) and not value.is_meta)
        inputs = [t for t in self._inputs.tensors if not self._is_replaced(t)]
        resident = [*model.parameters(), *model.buffers(), *held, *inputs, *state]
        libraries = held_by_libraries(self._place) if self._place.type == "cuda" else 0
        resident = [tensor for tensor in resident if not torch.nn.parameter.is_lazy(tensor)]
        # We hold the inputs that a step replaces, such as a cache's keys, so it gets copies that it can free.
        swap = Swap(lambda tensor: tensor.clone() if self._is_replaced(tensor) else tensor)

        def run_on_copies() -> None:
            swap.apply(self._inputs.roots)
            self.run()

        peak = allocator_peak(run_on_copies, _emptying(resident))
        self.rewind()
        return peak + libraries

    def _is_replaced(self, tensor: Tensor) -> bool:
        return self._lasting_inputs is not None and id(tensor) not in self._lasting_inputs

    def _shield_outside_leaves(self, loss: Tensor) -> None:
        """The loss may use tensors of the user's that are neither the model's nor inputs."""
        if self._outside_leaves is None:
            ours = set(map(id, itertools.chain(self._parameters, self._inputs.tensors)))
            self._outside_leaves = [(leaf, leaf.grad) for leaf in _leaves(loss) if id(leaf) not in ours]
            for leaf, _ in self._outside_leaves:
                leaf.grad = None

    def _restore_outside_leaves(self) -> None:
        for leaf, gradient in self._outside_leaves or ():
            leaf.grad = gradient


def _emptying(tensors: list[Tensor]) -> Iterator[Tensor]:
    """So that a tensor which the step replaces is freed as usual."""
    while tensors:
        yield tensors.pop()


def _leaves(loss: Tensor) -> list[Tensor]:
    nodes: set[Any] = set()
    pending: list[Any] = [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [edge[0] for edge in node.next_functions]
    return [leaf for node in nodes if (leaf := accumulated_leaf(node)) is not None]
