"""Construct a model without allocating it.

`torch.device("meta")` alone breaks constructors that read values (`linspace(...).tolist()` for drop rates),
and leaves index and mask buffers without theirs. So small tensors stay real, and large ones go to `meta`.
"""

import contextlib
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Made = TypeVar("Made")

# Elements. Integers and booleans are ids, indices and masks, whose values decide branches.
_SMALL_FLOATS = 2**16
_SMALL_INTEGERS = 2**22

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn, torch.randint}
_MOVES = {Tensor.to, Tensor.cuda, Tensor.cpu}
_FILLS = {
    *(
        getattr(Tensor, name)
        for name in ("normal_", "uniform_", "erfinv_", "clamp_", "mul_", "add_", "copy_")
    ),
    *(getattr(nn.init, name) for name in ("normal_", "uniform_", "kaiming_uniform_", "trunc_normal_")),
}
_WRITES = re.compile(r".*[^_]_|__set__|__setitem__")


def construct(make: Callable[[], Made], real: bool = False) -> Made:
    """Call a constructor without allocating, unless it must be `real` or reads a large tensor's values."""
    if not real:
        try:
            with weightless():
                return make()
        except Exception as error:
            if not re.search(r"\bmeta\b", str(error), re.IGNORECASE):
                raise
            cause = str(error).partition("\n")[0]
        warnings.warn(
            f"Building the model needs real weights, so they are allocated. ({cause:.200})", stacklevel=1
        )
    return make()


@contextlib.contextmanager
def weightless() -> Iterator[None]:
    """Within the block, large new tensors are on `meta`, and requests for a GPU are ignored."""
    hook = nn.modules.module.register_module_parameter_registration_hook(_drop_large_parameter)
    with hook, _LargeOnMeta():
        yield


def drop_weights(model: nn.Module) -> None:
    """Move the remaining parameters to `meta`. Shared ones stay shared, and buffers keep their values."""
    moved: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if _holds_data(parameter) and not isinstance(module, torch.jit.ScriptModule):
                setattr(module, name, moved.setdefault(parameter, _on_meta(parameter)))


def _holds_data(parameter: Tensor | None) -> bool:
    return type(parameter) is nn.Parameter and not parameter.is_meta


def _on_meta(parameter: nn.Parameter) -> nn.Parameter:
    empty = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
    vars(empty).update(vars(parameter))
    return empty


def _drop_large_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    """Catch what no mode sees, such as `torch.Tensor(m, n)`, before an initialiser touches its pages."""
    if _holds_data(parameter) and parameter.numel() > _SMALL_FLOATS:
        _forget(parameter)


def _forget(tensor: Tensor) -> None:
    """Move a tensor to `meta` in place, unless views or a graph still refer to it."""
    empty = _on_meta(tensor) if isinstance(tensor, nn.Parameter) else tensor.detach().to("meta")
    with contextlib.suppress(RuntimeError):
        torch.utils.swap_tensors(tensor, empty)


class _LargeOnMeta(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func in _MOVES:
            return _stay(*args, **kwargs)
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            kwargs["device"] = "cpu"
        if func in _FACTORIES:
            empty = func(*args, **{**kwargs, "device": "meta"})
            limit = _SMALL_FLOATS if empty.is_floating_point() else _SMALL_INTEGERS
            return empty if empty.numel() > limit else func(*args, **kwargs)
        tensors = list(_tensors([*args, *kwargs.values()]))
        if func in _FILLS and tensors[0].is_meta:
            return tensors[0]  # Nothing to fill, and meta kernels are slow.
        if len({tensor.is_meta for tensor in tensors}) == 2 and func is not Tensor.__getitem__:
            if _WRITES.fullmatch(func.__name__) and not tensors[0].is_meta:
                _forget(tensors[0])
            return func(*_to_meta(args), **{key: _to_meta(value) for key, value in kwargs.items()})
        return func(*args, **kwargs)


def _stay(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.to`, without a move to any device but `meta`."""
    for target in (*args, *kwargs.values()):
        if isinstance(target, torch.dtype | Tensor):
            tensor = tensor.to(target.dtype if isinstance(target, Tensor) else target)
        elif isinstance(target, str | torch.device) and str(target) == "meta":
            tensor = tensor.to("meta")
    return tensor.to(**{key: kwargs[key] for key in ("memory_format", "copy") if key in kwargs})


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif type(value) in (list, tuple):
        for item in value:
            yield from _tensors(item)


def _to_meta(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_to_meta, value))
    return value.to("meta") if isinstance(value, Tensor) else value
