"""What an op or a loop costs, found as an estimate finds it: by running it on ghosts."""

import contextlib
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from torchtailor._torch.dispatch import current_handler, tap, untapped
from torchtailor.hardware.devices import Device
from torchtailor.passes.chunk.loop import Item, reads
from torchtailor.passes.chunk.program import instruction
from torchtailor.passes.chunk.scene import Scene
from torchtailor.passes.chunk.survey import Spec
from torchtailor.profiling.ghost_step import trace_step
from torchtailor.profiling.step import make_step
from torchtailor.trace import values
from torchtailor.trace.layout import Layout
from torchtailor.trace.recorder import Recorder

Result = TypeVar("Result")


class Cost(NamedTuple):
    extra: int
    """The most bytes that it holds beyond its inputs and its results."""
    seconds: float


class Meter:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.device = recorder.device

    def costs(self, scene: Scene) -> dict[Node, Cost]:
        """Of every node. Views and barriers count as free."""
        ran = {node: self.cost(scene, node) for node in scene.nbytes if node not in scene.barriers}
        return {node: ran.get(node) or Cost(0, 0.0) for node in scene.nodes}

    def cost(self, scene: Scene, item: Item) -> Cost | None:
        """In a pass without gradients. `None` if it cannot run without values."""
        recorder, run = self._recorder, instruction(scene, item)
        inputs = self._ghosts(reads(item))
        events, ops = len(recorder.ledger.events), len(recorder.ops)
        with contextlib.suppress(Exception), tap(recorder):
            run(inputs)
            levels = list(itertools.accumulate((n for _, n in recorder.ledger.events[events:]), initial=0))
            return Cost(max(levels) - levels[-1], sum(op.facts.time.seconds for op in recorder.ops[ops:]))
        return None

    @staticmethod
    def _ghosts(nodes: Iterable[Node]) -> dict[Node, Any]:
        def ghost(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            spec = Spec.of(value)
            return Layout(spec.dtype, 0, spec.shape, spec.stride).on(values.absent_storage(spec.nbytes))

        return {node: map_aggregate(node.meta.get("val"), ghost) for node in nodes}


def with_meter(device: Device, autocast: torch.dtype | None, work: Callable[[Meter], Result]) -> Result:
    """Do `work` inside an estimate, so that ops run as they would on `device`."""
    results: list[Result] = []

    def forward() -> None:
        recorder: Any = current_handler()
        with untapped():
            results.append(work(Meter(recorder)))
        recorder.ops.clear()

    host = nn.Module()
    host.forward = forward
    trace_step(make_step(host, autocast=autocast, device=device))
    return results[0]


def scratch_of(scene: Scene, device: Device, autocast: torch.dtype | None) -> dict[Node, int]:
    costs = with_meter(device, autocast, lambda meter: meter.costs(scene))
    return {node: cost.extra for node, cost in costs.items()}
