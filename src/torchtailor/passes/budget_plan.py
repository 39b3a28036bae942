"""The base of the plans that keep a budget on one device."""

import contextlib
import functools
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self, TypeVar, cast

import torch
from torch import nn

from torchtailor.errors import PlanError
from torchtailor.passes.budget import padded
from torchtailor.passes.fingerprint import require_match
from torchtailor.passes.own_checkpointing import OwnCheckpointingOff
from torchtailor.passes.plan import Plan
from torchtailor.passes.transform import Candidate, Stack, Transform, setup_of
from torchtailor.passes.verify import Trial, verify
from torchtailor.passes.verify_function import verify_function
from torchtailor.profiling.accelerate_wrapper import unwrapped
from torchtailor.profiling.jobs import holder_of, step_of
from torchtailor.profiling.optimizers import is_optimizer_name
from torchtailor.profiling.step import Loss, OptimizerFactory, Step
from torchtailor.profiling.trainer import TrainerStep, is_trainer, memory_settings
from torchtailor.records.budget import Terms, entry_names
from torchtailor.records.checkpoint import Recomputation
from torchtailor.records.plan import Verification
from torchtailor.report.plan import SLOW, slowdown
from torchtailor.runtime import coverage
from torchtailor.runtime.entries import FunctionRuntime, runtimes_on
from torchtailor.runtime.fitted import Context, Setup, device_named, install, terms_on, uninstall
from torchtailor.runtime.overrides import overrides_on
from torchtailor.state.replicas import replicate, warn_of_globals
from torchtailor.units import format_bytes

Target = TypeVar("Target")
PlanAgain = Callable[[Step, int | None], Candidate]
"""`(step, bytes or None for the minimum)`. It raises `BudgetError`, and must pickle."""


def _setup_by(search: PlanAgain, step: Step, limit: int | None) -> Setup:
    return search(step, limit).setup()


def _own_forward(target: Any) -> contextlib.AbstractContextManager[object]:
    """A plan goes inside the wrapper that accelerate has put on a trainer's model."""
    return unwrapped(target) if is_trainer(target) else contextlib.nullcontext()


class BudgetPlan(Plan):
    """A plan that is a list of transforms, and keeps the budget in its `terms`."""

    terms: Terms
    needed: int

    @property
    def budget(self) -> int:
        """The budget in bytes. For `"min"`, the minimum that was found."""
        return self.terms.budget

    @abstractmethod
    def _transforms(self) -> tuple[Transform, ...]:
        """Return the plan as transforms, innermost first."""

    @abstractmethod
    def _search(self) -> PlanAgain:
        """Return what plans again for a call whose shapes or mode differ from the planned one."""

    def _allowances(self) -> dict[str, bool]:
        """Return what `verify` lets differ from the original, as fields of `Trial`."""
        return {}

    @property
    def _entry_names(self) -> tuple[str, ...]:
        return entry_names(self.terms.entries)

    def _own_checkpointing(self, recomputation: Recomputation) -> Transform:
        return OwnCheckpointingOff(self._entry_names if recomputation.replaces_own else ())

    def _holder(self, model: Any) -> nn.Module:
        """Return what the plan's module names start from: the model, or a function's state."""
        return model if self.terms.entries is None else holder_of(model, self.model.modules.get("", "step"))

    def _made_for(self, step: Step, stack: Stack | None = None) -> Self:
        """Remember what no file can hold. The stack keeps its graphs alive for `apply`."""
        vars(self).update(_context=Context(step.loss, step.optimizer, step.device), _stack=stack)
        if self.terms.lowest and slowdown(self) >= SLOW:
            warnings.warn(
                f'budget="min" lowers the peak from {format_bytes(self.before.memory.peak)} to '
                f"{format_bytes(self.after.memory.peak)}, at a predicted {slowdown(self):.1f} times the "
                "time. A larger budget may be much faster.",
                stacklevel=3,
            )
        for other in step.others() if isinstance(step, TrainerStep) else ():
            needed = Candidate.estimate(padded(other), *self._transforms()).needed
            if needed > self.budget:
                coverage.warn(
                    "The plan is for the costliest batch, and under it a batch of other shapes needs "
                    f"{format_bytes(needed)}, which is above the budget."
                )
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _context_with(self, loss: Loss | None, optimizer: str | OptimizerFactory | None) -> Context:
        known: Context = vars(self).get("_context") or Context()
        return Context(loss or known.loss, optimizer or known.optimizer, known.device)

    def apply(
        self,
        model: Target,
        *,
        loss: Loss | None = None,
        optimizer: str | OptimizerFactory | None = None,
        inplace: bool = False,
    ) -> Target:
        """Return a model of the same class, on the same weights, that keeps the budget.

        `model` stays as it was, unless `inplace` asks to change and return that very object. A plan for a
        function takes its `state`, and one for a trainer the trainer. Those are always changed in place.

        Called with other shapes or in another mode, it plans again. For that, a plan from a file can be given
        the `loss` and `optimizer` that it was made with.

        Raises:
            PlanError: if the plan was made for another model.
        """
        holder = self._holder(model)
        require_match(self.model, holder)
        context = self._context_with(loss, optimizer)
        wrappers = Stack(context.device or device_named(self.before.step.device), self._transforms()).wrappers
        if strangers := [name for name in (*wrappers, *self._entry_names) if name not in self.model.modules]:
            raise PlanError(f"The plan is damaged: the model has no module {strangers[0]!r}. Make it again.")
        is_function = self.terms.entries is not None
        planned = [each for each in holder.modules() if any(overrides_on(each))] if is_function else [holder]
        if runtimes_on(holder) or ((inplace or is_function) and any(map(terms_on, planned))):
            raise PlanError("This model has a plan already. Take that off first, with its remove(model).")
        if is_function:
            own = memory_settings(model) if is_trainer(model) else self.terms.switches
            if planned_with := [setting for setting in self.terms.switches if setting not in own]:
                coverage.warn(
                    f"The plan was made with {', '.join(planned_with)}, and this trainer has other "
                    "arguments, so its budget may not hold. Make the plan again."
                )
            self._placed(holder, inplace=True)
            with _own_forward(model):
                FunctionRuntime(self.terms, wrappers, self.before.step.train).install(holder)
            return model
        if not inplace:
            warn_of_globals(holder)
        fitted = self._placed(holder, inplace=inplace)
        first = setup_of(wrappers, self.needed, self.after)
        install(fitted, self.terms, first, functools.partial(_setup_by, self._search()), self, context)
        return cast(Target, fitted)

    def _placed(self, holder: nn.Module, *, inplace: bool) -> nn.Module:
        """Return the modules to give the wrappers to, with their weights where the plan wants them."""
        return holder if inplace else replicate(holder)

    def remove(self, model: Any) -> None:
        """Undo an `apply` that was in place."""
        holder = self._holder(model)
        own = [runtime for runtime in runtimes_on(holder) if runtime.terms == self.terms]
        if not own and self.terms not in terms_on(holder):
            raise PlanError(f"This plan has not been applied to this {type(model).__name__}.")
        with _own_forward(model):
            for runtime in own:
                runtime.remove_from(holder)
        uninstall(holder, self.terms)

    def verify(  # type: ignore[override]
        self,
        model: Any,
        args: Any = (),
        kwargs: Mapping[str, Any] | None = None,
        *,
        loss: Loss | None = None,
        optimizer: str | OptimizerFactory | None = None,
        tolerance: float | None = None,
        state: Mapping[str, Any] | nn.Module | None = None,
    ) -> Verification:
        """Really run the planned step with and without the plan, and put all state back.

        Args:
            loss: with `optimizer`, those that the plan was made with, if it comes from a file.
            state: for the plan of a function, which is then the first argument.
            tolerance: the largest error, as a share of a tensor's largest value. Default: by the dtypes.

        Raises:
            PlanError: if outputs, gradients or buffers differ, or the real peak is above the budget.
        """
        step, context = self.before.step, self._context_with(loss, optimizer)
        is_function = self.terms.entries is not None
        if (
            not is_function
            and step.optimizer
            and not (context.optimizer or is_optimizer_name(step.optimizer))
        ):
            raise PlanError(f"This plan was made with the optimizer {step.optimizer}. Pass it as optimizer=.")
        # A CPU runs other kernels, so its peak says nothing of a GPU's budget.
        weights = self._holder(model if state is None else state).parameters()
        is_here = self.before.memory.reserved is None or any(weight.is_cuda for weight in weights)
        trial = Trial(
            train=step.train,
            loss=context.loss,
            optimizer=context.optimizer or step.optimizer,
            accumulate=step.accumulate,
            autocast=getattr(torch, step.autocast, None) if step.autocast else None,
            budget=self.terms.budget if is_here else None,
            tolerance=tolerance,
            **self._allowances(),
        )
        if not is_function:
            with self._fitted(model, loss, optimizer) as fitted:
                return verify(model, fitted, args, kwargs, trial)
        options: Any = {} if is_trainer(model) else {"train": step.train, "autocast": trial.autocast}
        job = step_of(model, args, kwargs, state=state, **options)
        if isinstance(model, nn.Module):
            raise PlanError("This plan is for a function or a trainer. Pass that, as for the plan.")
        return verify_function(
            job, functools.partial(self._applied, model if state is None else state), trial
        )

    @contextlib.contextmanager
    def _fitted(self, model: nn.Module, loss: Loss | None, optimizer: Any) -> Iterator[nn.Module]:
        yield self.apply(model, loss=loss, optimizer=optimizer)

    @contextlib.contextmanager
    def _applied(self, state: Any) -> Iterator[None]:
        self.apply(state)
        try:
            yield
        finally:
            self.remove(state)
