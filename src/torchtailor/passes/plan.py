"""The base of the plans that users hold."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

from rich.console import RenderableType
from torch import nn
from torch.optim import Optimizer

from torchtailor.records.files import Format, StrPath, write_text
from torchtailor.records.plan import PlanRecord, Verification
from torchtailor.report.page import notebook_cell, plan_page
from torchtailor.report.profile import Profile
from torchtailor.report.terminal import printable, to_text
from torchtailor.units import format_bytes

AnyOptimizer = TypeVar("AnyOptimizer", bound=Optimizer)


class Plan(PlanRecord, ABC):
    """A way to rewrite one model, as data. `before` and `after` are its profiles without and with the plan.

    A pass derives its class from this one and from its own record: `SplitPlan(Plan, SplitRecord)`.
    """

    FORMAT: ClassVar[Format]
    before: Profile
    after: Profile

    @abstractmethod
    def apply(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        """The rewritten model. `model` stays as it was; another model than the plan's raises `PlanError`."""

    @abstractmethod
    def verify(self, model: nn.Module, args: Any = (), kwargs: Any = None, **options: Any) -> Verification:
        """Really run the model with and without the plan. Raises `PlanError` if they disagree."""

    @abstractmethod
    def __rich__(self) -> RenderableType:
        """The explanation, in the user's module names."""

    def wrap(self, optimizer: AnyOptimizer) -> AnyOptimizer:
        """Return the optimizer to train with: the very one, stepping piece by piece if the plan offloads."""
        return optimizer

    def save(self, path: StrPath) -> None:
        """Write versioned JSON that `torchtailor.load` reads. It holds no code."""
        self.FORMAT.save(self, path)

    def html(self, path: StrPath) -> None:
        """Write the explanation, and memory before and after, as one page that works offline."""
        write_text(path, plan_page(self, self._whole_view(), self._figure()))

    def _whole_view(self) -> RenderableType:
        """The explanation for the page, where nothing need be cut short."""
        return self.__rich__()

    def _figure(self) -> str:
        """A drawing for the page, as SVG."""
        return ""

    def __str__(self) -> str:
        return to_text(self.__rich__())

    def __repr__(self) -> str:
        return (
            f"<{type(self).__name__} for {printable(self.before.step.model)}: "
            f"peak {format_bytes(self.before.memory.peak)} -> {format_bytes(self.after.memory.peak)}>"
        )

    def _repr_html_(self) -> str:
        return notebook_cell(str(self))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))
