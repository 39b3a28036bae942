"""Recognises quantised layers by what they hold, so that no quantiser's package is needed."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from torchtailor._torch.module_tables import own_parameters, own_tensors
from torchtailor._torch.storage import dense_parts, is_wrapper
from torchtailor.state.closure_vars import is_users

_SCALES = ("scale", "zero_point", "qzeros", "g_idx", "absmax", "weight_shape")
# How the attributes begin in which a weight of torchao's, or of ours, says how its inputs are quantised.
_OF_INPUTS = ("act_quant", "act_scale", "activation", "input_quant")
# bitsandbytes nests a weight's state two deep, where the scales are quantised themselves.
_DEEPEST = 2


class Packed(NamedTuple):
    """The quantised weights of one layer."""

    elements: int
    """As many as the unquantised weights have."""
    bits: int
    """Of each element, without scales and zero points."""
    tensors: list[Tensor]
    """All that stores them, with scales and zero points. A bias is not among them."""

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for tensor in self.tensors for part in dense_parts(tensor))


def packed_in(module: nn.Module) -> Packed | None:
    """Return a module's own quantised weights, or `None` if it has none."""
    own = {name: tensor for name, tensor in own_tensors(module).items() if "bias" not in name}
    if not own:
        return None
    scales = [tensor for name, tensor in own.items() if any(word in name for word in _SCALES)]
    weights = [
        tensor
        for tensor in own.values()
        if (scales or type(tensor) not in (Tensor, nn.Parameter))
        and not any(tensor is scale for scale in scales)
        and _is_packed(tensor)
    ]
    if not weights:
        return None
    elements = _logical_elements(module, weights)
    stored = sum(max(part.nbytes for part in dense_parts(weight)) for weight in weights)
    # bitsandbytes' 8-bit layers move their scales from the weight to a state at the first call.
    holders = [
        *(vars(each) for each in weights if not is_wrapper(each)),
        {"state": vars(module).get("state")},
    ]
    tensors = {id(t): t for t in (*weights, *scales, *(t for each in holders for t in _attached(each)))}
    is_alias = {id(getattr(holder, "CB", None)) for holder in (*weights, holders[-1]["state"])}
    kept = [tensor for key, tensor in tensors.items() if key not in is_alias]
    return Packed(elements, round(8 * stored / max(elements, 1)), kept)


def _is_packed(tensor: Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.dim() < 2:
        return False
    if vars(tensor).get("quant_state") is not None:  # FSDP needs its 4 bits packed into floats
        return True
    dtypes = (part.dtype for part in (dense_parts(tensor) if is_wrapper(tensor) else [tensor]))
    return any(dtype is torch.int32 or (dtype.itemsize == 1 and dtype is not torch.bool) for dtype in dtypes)


def _logical_elements(module: nn.Module, weights: list[Tensor]) -> int:
    sides = [getattr(module, name, None) for name in ("out_features", "in_features")]
    if len(weights) == 1 and isinstance(sides[0], int) and isinstance(sides[1], int):
        return sides[0] * sides[1]
    states = (vars(weight).get("quant_state") for weight in weights)
    return sum((state or weight).shape.numel() for state, weight in zip(states, weights, strict=True))


def works_by_rows(module: nn.Module) -> bool:
    """Return whether it is a frozen quantised linear layer that leaves its inputs in floating point.

    Quantised inputs may share a scale or their outliers, and then a row's result depends on the others.
    """
    packed = packed_in(module)
    if not (packed and isinstance(getattr(module, "out_features", None), int)):
        return False
    if next(module.children(), None) is not None or any(p.requires_grad for p in own_parameters(module)):
        return False
    weight = packed.tensors[0]
    if not is_wrapper(weight):  # bitsandbytes' 4 bits, or GPTQ and AWQ
        return vars(weight).get("quant_state") is not None or "qweight" in own_tensors(module)
    settings = (value for name, value in vars(weight).items() if name.startswith(_OF_INPUTS))
    return type(module) is nn.Linear and all(value is None for value in settings)


def parameter_counts(module: nn.Module) -> dict[int, int]:
    """Return the elements of each of a module's own parameters, by `id`. Scales count as none."""
    weights = [p for p in own_parameters(module) if not nn.parameter.is_lazy(p)]
    counts = {id(weight): weight.numel() for weight in weights}
    if packed := packed_in(module):
        counts |= dict.fromkeys(map(id, packed.tensors), 0) | {id(packed.tensors[0]): packed.elements}
    return counts


def weight_tensors(model: nn.Module) -> list[Tensor]:
    """Return a model's parameters, and whatever else stores its quantised weights."""
    packs = filter(None, map(packed_in, model.modules()))
    return [*model.parameters(), *(tensor for packed in packs for tensor in packed.tensors)]


def own_weights(module: nn.Module) -> list[Tensor]:
    """Return the dense tensors that store a module's own weights, quantised or not."""
    packed = packed_in(module)
    weights = {id(t): t for t in (*own_parameters(module), *(packed.tensors if packed else ()))}
    return [part for t in weights.values() if not nn.parameter.is_lazy(t) for part in dense_parts(t)]


def _attached(attributes: dict[str, Any], depth: int = _DEEPEST) -> Iterator[Tensor]:
    for value in attributes.values():
        if isinstance(value, Tensor):
            yield value
        elif depth and _is_state(value):
            yield from _attached(vars(value), depth - 1)


def with_attached(
    attributes: dict[str, Any], convert: Callable[[Tensor], Tensor], depth: int = _DEEPEST
) -> dict[str, Any]:
    """Return a tensor's Python attributes with other tensors in them. Objects that hold one are copied."""
    converted = dict(attributes)
    for name, value in attributes.items():
        if isinstance(value, Tensor):
            converted[name] = convert(value)
        elif depth and _is_state(value) and any(True for _ in _attached(vars(value), depth - 1)):
            converted[name] = copy.copy(value)
            vars(converted[name]).update(with_attached(vars(value), convert, depth - 1))
    return converted


def _is_state(value: Any) -> bool:
    return is_users(type(value).__module__) and hasattr(value, "__dict__") and not callable(value)
