"""The hooks that run around a module's forward and backward."""

from collections import defaultdict
from typing import Any

from torch import nn
from torch.nn.modules import module as module_hooks


def _tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    return (
        module._forward_pre_hooks,
        module._forward_hooks,
        module._backward_pre_hooks,
        module._backward_hooks,
    )


def is_hooked(module: nn.Module) -> bool:
    return any(_tables(module))


def hook_keys(module: nn.Module) -> list[int]:
    return [key for table in _tables(module) for key in table]


def has_global_hooks() -> bool:
    """Whether someone other than torchtailor has hooks on all modules."""
    tables = (
        module_hooks._global_forward_pre_hooks,
        module_hooks._global_forward_hooks,
        module_hooks._global_backward_pre_hooks,
        module_hooks._global_backward_hooks,
    )
    owners = (str(getattr(hook, "__module__", "")) for table in tables for hook in list(table.values()))
    return not all(owner.startswith("torchtailor.") for owner in owners)


def hook_numbers(module: nn.Module) -> tuple[int, ...]:
    return (*module._forward_pre_hooks, *module._forward_hooks)


def has_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def drop_hooks(module: nn.Module) -> None:
    for table in _tables(module):
        table.clear()


def step_without_hooks(optimizer: Any, **options: Any) -> Any:
    """Take an optimizer's own step, without its hooks and a scheduler's count of calls."""
    step, names = type(optimizer).step, ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    tables = {name: vars(optimizer)[name] for name in names}
    vars(optimizer).update({name: {} for name in names})  # a subclass's `super().step()` would run them
    try:
        return (step.__wrapped__ if getattr(step, "hooked", False) else step)(optimizer, **options)
    finally:
        vars(optimizer).update(tables)


def has_own_step(optimizer: Any) -> bool:
    """Return whether an optimizer has torch's hooks, and nobody but a scheduler has replaced its `step`."""
    step = vars(optimizer).get("step")
    is_schedulers = (
        hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    )
    is_own = step is None or is_schedulers or getattr(step, "__func__", None) is type(optimizer).step
    return is_own and "_optimizer_step_pre_hooks" in vars(optimizer)


def is_inside_ddp() -> bool:
    return nn.parallel.DistributedDataParallel._active_ddp_module is not None


def optimizer_settings(optimizer: Any) -> dict[str, Any]:
    """Return an optimizer's attributes as when it was new: without state, hooks or another `step`."""
    return {
        name: defaultdict(dict) if name == "state" else type(value)() if name.endswith("_hooks") else value
        for name, value in vars(optimizer).items()
        if name != "step"
    }


def note_step(optimizer: Any) -> None:
    """Tell a scheduler that the optimizer has stepped, or it warns of the order of the two."""
    optimizer._opt_called = True


def mark_as_scheduled(step: Any, like: Any) -> None:
    """Give a new `step` the mark of any scheduler that had wrapped the old, which would warn without it."""
    if hasattr(like, "_wrapped_by_lr_sched"):
        step._wrapped_by_lr_sched = True
