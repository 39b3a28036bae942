"""What `fit` returns for one device."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType
from torch import nn

from torchtailor.errors import TraceError
from torchtailor.passes.budget import out_of_reach, padded
from torchtailor.passes.budget_plan import BudgetPlan, PlanAgain, Target
from torchtailor.passes.fit.whole_device import is_held_by_device
from torchtailor.passes.levers import in_order, planner_for
from torchtailor.passes.loss_tiles import LossTiles
from torchtailor.passes.offload.activations import Offloading
from torchtailor.passes.offload.candidates import missed_owners
from torchtailor.passes.offload.jobs import unwrap_optimizers, wrapping_optimizers
from torchtailor.passes.offload.optimizer import wrap
from torchtailor.passes.offload.placement import bring_back, placed, weights_kept_in_place
from torchtailor.passes.offload.state import StateOffloading
from torchtailor.passes.plan import AnyOptimizer
from torchtailor.passes.progress import searching
from torchtailor.passes.transform import Candidate, Stack, Transform
from torchtailor.passes.unread_cache import CacheOff
from torchtailor.profiling.gpu_memory import largest_budget
from torchtailor.profiling.step import Loss, OptimizerFactory, Step
from torchtailor.records.checkpoint import Recomputation
from torchtailor.records.chunk import Rewrite
from torchtailor.records.files import Format, StrPath, as_path
from torchtailor.records.fit import FitRecord
from torchtailor.records.offload import OffloadedState
from torchtailor.report.fit import fit_view
from torchtailor.report.trade_off_drawing import trade_off_svg


class FitPlan(BudgetPlan, FitRecord):
    FORMAT = Format("fit-plan")

    def _transforms(self) -> tuple[Transform, ...]:
        stripped = self._entry_names if self.loss_only else ()
        tiles = LossTiles(self._entry_names, self.loss_tile)
        own = self._own_checkpointing(self.recomputation)
        return (
            *in_order(self.rewrites, self.recomputation, loss_only=stripped),
            *self._offloading,
            tiles,
            CacheOff(self.skips_cache),
            own,
        )

    @property
    def _offloading(self) -> tuple[Offloading, StateOffloading]:
        folder = vars(self).get("_folder")
        return Offloading(self.offloaded, folder), StateOffloading(
            self.offloaded_state, self._entry_names, folder
        )

    def apply(
        self,
        model: Target,
        *,
        loss: Loss | None = None,
        optimizer: str | OptimizerFactory | None = None,
        inplace: bool = False,
        folder: StrPath | None = None,
        checkpoint: StrPath | None = None,
    ) -> Target:
        """Return the fitted model, as `BudgetPlan.apply` does.

        Args:
            folder: where offloading to disk writes. By default a temporary folder.
            checkpoint: safetensors with the weights of a `meta` model. Offloaded ones are read as needed.
        """
        plan = dataclasses.replace(self)
        folder = None if folder is None else str(as_path(folder).absolute())
        vars(plan).update(vars(self), _folder=folder, _checkpoint=checkpoint)
        if self.terms.entries is None or not self._steps_in_pieces:
            return BudgetPlan.apply(plan, model, loss=loss, optimizer=optimizer, inplace=inplace)
        with wrapping_optimizers(model, self._holder(model)):
            return BudgetPlan.apply(plan, model, loss=loss, optimizer=optimizer, inplace=inplace)

    def _placed(self, holder: nn.Module, *, inplace: bool) -> nn.Module:
        is_for_gpu = self.before.memory.reserved is not None
        return placed(
            holder,
            self._offloading[1],
            self.after.memory.offloaded,
            vars(self).get("_checkpoint"),
            inplace=inplace,
            is_for_gpu=is_for_gpu,
        )

    @property
    def _steps_in_pieces(self) -> bool:
        return bool(self.offloaded_state and (self.offloaded_state.optimizer or self.offloaded_state.weights))

    def wrap(self, optimizer: AnyOptimizer) -> AnyOptimizer:
        """Return the optimizer to train with: the very one, which steps piece by piece if the plan offloads.

        Raises:
            PlanError: if it must, and its update of one parameter depends on the others.
        """
        if self._steps_in_pieces:
            wrap(optimizer, self.before.memory.optimizer)
        return optimizer

    def remove(self, model: Any) -> None:
        """Undo an `apply` that was in place, and bring back to the device what it has offloaded."""
        super().remove(model)
        if self.offloaded_state:
            bring_back(holder := self._holder(model))
            unwrap_optimizers(model, holder)

    @contextlib.contextmanager
    def _fitted(self, model: nn.Module, loss: Loss | None, optimizer: Any) -> Iterator[nn.Module]:
        with weights_kept_in_place(model) if self.offloaded_state else contextlib.nullcontext():
            yield self.apply(model, loss=loss, optimizer=optimizer)

    def _search(self) -> PlanAgain:
        rewrites = self.rewrites if self.before.step.train else ()
        return functools.partial(_plan_again, rewrites, self.recomputation, self._offloading, self.loss_only)

    def _allowances(self) -> dict[str, bool]:
        return {"loss_only": self.loss_only, "dropout": not (self.rewrites and self.before.step.train)}

    def __rich__(self) -> RenderableType:
        return fit_view(self)

    def _figure(self) -> str:
        return trade_off_svg(self.trade_offs)


def _plan_again(
    rewrites: tuple[Rewrite, ...],
    again: Recomputation,
    offloading: tuple[Offloading, StateOffloading],
    loss_only: bool,
    step: Step,
    limit: int | None,
) -> Candidate:
    """Plan for another call. Before a search, try the first plan's mix without its loops and with them."""
    step, loss_only, state = padded(step), loss_only and step.train, offloading[1].record
    planned = Stack(step.device, (*in_order(rewrites, again), *offloading)).wrappers.keys()
    is_worth_trying = (rewrites and step.train) or (state and (state.weights or state.optimizer))
    if is_worth_trying and limit is not None and planned <= dict(step.model.named_modules()).keys():
        for loops in dict.fromkeys(((), rewrites if step.train else ())):
            with contextlib.suppress(TraceError):
                own = in_order(loops, again if step.train else Recomputation(), loss_only=("",) * loss_only)
                activations = offloading[0] if step.train else Offloading()
                mix = Candidate.estimate(
                    step, *own, activations, offloading[1], CacheOff.for_step(step, loss_only=loss_only)
                )
                # This call's pieces may have come out smaller than those of the calls that it will serve.
                spare = limit - mix.needed - 2 * max((loop.recipe.piece for loop in loops), default=0)
                if spare >= 0 and not missed_owners(mix.trace):
                    return mix
    with searching() as progress:
        allowed = state and OffloadedState(state.place, state.budget)
        if state and state.optimizer and step.train and not step.optimizer:  # it is there, though unknown
            allowed = dataclasses.replace(state, weights=(), weight_bytes=0)
        planner = planner_for(step, progress, loss_only=loss_only, offload=allowed)
        mix = planner.search(_with_room_to_grow(limit, planner.before) if state and state.weights else limit)
        mix = planner.search(limit) if state and state.weights and mix.needed > (limit or mix.needed) else mix
        usual = largest_budget(step.device)
        if (
            limit is not None
            and usual < mix.needed <= limit < step.device.memory
            and not is_held_by_device(mix.trace)
        ):
            mix = min(mix, planner.search(usual), key=lambda each: each.needed)
    for kind in (Offloading, StateOffloading):
        own_choice = dataclasses.replace(mix.stack[kind], folder=offloading[1].folder)  # type: ignore[type-var]
        mix = mix._replace(stack=mix.stack.replacing(own_choice))
    if limit is not None and mix.needed > limit:
        raise out_of_reach(limit, mix.trace, ["smaller inputs"])
    return mix


def _with_room_to_grow(limit: int | None, plain: Candidate) -> int | None:
    """Weights would fill any limit, and then a cache that grows would need a new plan for each token."""
    residents = plain.trace.ledger.residents
    beside_weights = plain.needed - sum(block.nbytes for block in residents if block.kind == "parameters")
    return limit and limit - min(beside_weights, limit // 8)
