"""Offloading of what lasts between steps: weights, and optimizer state with its gradients."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from torchtailor._torch.frames import as_compiled
from torchtailor._torch.hooks import is_inside_ddp
from torchtailor._torch.recompute import gathers_its_weights
from torchtailor.errors import PlanError
from torchtailor.hardware.devices import Device
from torchtailor.passes.offload.gradients import accumulators
from torchtailor.passes.offload.optimizer import StatePolicy, set_policies, settle_optimizers
from torchtailor.passes.offload.places import Place, recorder_now, run_locals
from torchtailor.passes.offload.storages import Movable, movable_of, restore, rests_readable
from torchtailor.passes.offload.weights import FetchWeights, Schedule, awaits_backward, weights_for
from torchtailor.records.offload import OffloadedState
from torchtailor.runtime import coverage
from torchtailor.runtime.forward_overrides import Wrappers
from torchtailor.runtime.overrides import Forward, Wrapper
from torchtailor.state.quantized import own_weights
from torchtailor.trace.nesting import tensors_inside


@dataclass(frozen=True)
class StateOffloading:
    """The `Transform` that offloads weights, gradients and optimizer state."""

    record: OffloadedState | None = None
    entries: tuple[str, ...] = ("",)
    """The step's outermost modules."""
    folder: str | None = None

    def wrappers(self, device: Device) -> Wrappers:
        if self.record is None:
            return {}
        schedule = Schedule(self.record.weights, self.record.ahead, self.place)
        found: dict[str, list[Wrapper]] = {
            fetch.module: [FetchWeights(schedule, index)] for index, fetch in enumerate(schedule.fetches)
        }
        for path in self.entries:
            found.setdefault(path, []).append(_Entry(self, schedule, path))
        return found

    @property
    def place(self) -> Place:
        assert self.record is not None
        return Place(self.record.place, self.folder)

    def weights_in(self, module: nn.Module, path: str = "") -> Iterator[Tensor]:
        """Yield the weights that leave, of a module with this name."""
        for fetch in self.record.weights if self.record else ():
            yield from weights_for(fetch, module, path)

    def mark(self, module: nn.Module, path: str) -> list[Tensor]:
        """Tell optimizers what to do with each trained weight, and return those whose gradients leave."""
        record = self.record
        assert record is not None
        if not (record.optimizer or record.weights):
            return []
        trained = {name: weight for name, weight in module.named_parameters(path) if weight.requires_grad}
        kept = [trained.pop(name) for name in record.kept if name in trained]
        set_policies(kept, StatePolicy(self.place, record.ahead, is_offloaded=False))
        set_policies(trained.values(), StatePolicy(self.place, record.ahead, record.optimizer))
        return list(trained.values()) if record.optimizer else []


@dataclass(frozen=True)
class _Entry:
    """The wrapper of an outermost module."""

    offloading: StateOffloading
    schedule: Schedule
    path: str
    ignores_sizes = True

    def __call__(self, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
        offloading, record = self.offloading, self.offloading.record
        assert record is not None
        leaving = offloading.mark(module, self.path) if torch.is_grad_enabled() else []
        settled = run_locals().setdefault(_Entry, weakref.WeakKeyDictionary())
        if settled.get(module) != (self.schedule, Movable.weights_sent):
            is_final = self._recall_others(module)
            self.schedule.settle(module, self.path)
            settle_optimizers()
            settled[module] = is_final and (self.schedule, Movable.weights_sent)
        if leaving and is_inside_ddp():
            coverage.warn("DDP keeps a copy of all gradients, so the budget does not hold.")
        nodes = accumulators(leaving, offloading.place, overlaps=record.ahead > 0)
        with self.schedule.prefetching(self.path):
            output = as_compiled(forward, *args, **kwargs)
        for tensor in tensors_inside(output) if nodes else ():
            if tensor.grad_fn is not None:  # a reentrant checkpoint links its weights only in backward
                cast(Any, tensor.grad_fn).metadata["torchtailor.accumulators"] = nodes
        return output

    def _recall_others(self, module: nn.Module) -> bool:
        """Bring back the weights that another kind of call has offloaded. Return whether all have come."""
        record = self.offloading.record
        assert record is not None
        owners = {name for fetch in record.weights for name in fetch.owners}
        others: list[Tensor] = []
        for name, each in module.named_modules(prefix=self.path):
            kind: type = type(each)
            if gathers_its_weights(kind) and (record.weights or record.optimizer):
                raise PlanError("This plan offloads weights or gradients, and FSDP keeps those to itself.")
            others += [] if name in owners else filter(movable_of, own_weights(each))
        ours = set(map(movable_of, self.offloading.weights_in(module, self.path))) if others else ()
        others = [weight for weight in others if movable_of(weight) not in ours]
        if others and awaits_backward() and not recorder_now():  # that graph's budget has no room for them
            if all(map(rests_readable, others)):
                return False
            coverage.warn(
                "A call between another's forward and backward brings back weights that it had offloaded."
            )
        restore(others)
        return True
