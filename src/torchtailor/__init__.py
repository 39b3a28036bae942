"""Measure a PyTorch model, then cut it to fit.

The names in `__all__` are public. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchtailor.errors import BudgetError, PlanError, TailorError
    from torchtailor.hardware.devices import Device
    from torchtailor.loading import load
    from torchtailor.ops.custom import register_op
    from torchtailor.passes.plan import Plan
    from torchtailor.passes.split import split
    from torchtailor.profiling.estimate import estimate
    from torchtailor.profiling.max_size import max_size
    from torchtailor.report.profile import Profile

__all__ = [
    "BudgetError",
    "Device",
    "Plan",
    "PlanError",
    "Profile",
    "TailorError",
    "estimate",
    "load",
    "max_size",
    "register_op",
    "split",
]

# Imported on first use, so that `--help` and reading a saved file do not wait for torch.
_HOMES = {
    "BudgetError": "errors",
    "Device": "hardware.devices",
    "Plan": "passes.plan",
    "PlanError": "errors",
    "Profile": "report.profile",
    "TailorError": "errors",
    "estimate": "profiling.estimate",
    "load": "loading",
    "max_size": "profiling.max_size",
    "register_op": "ops.custom",
    "split": "passes.split",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
