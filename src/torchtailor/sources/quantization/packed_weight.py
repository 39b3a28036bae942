"""A quantised weight without its quantiser: the bytes of one, behind the shape and dtype of a plain one."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from torchtailor._torch.storage import strided_wrapper, without_subclass_overrides
from torchtailor.ops.rules.packed import packed_product, unpack
from torchtailor.trace.layout import map_leaves

aten = torch.ops.aten
_SAME_DATA = (aten.detach.default, aten.alias.default, aten._to_copy.default)
_PRODUCTS = ("aten.mm", "aten.addmm", "aten.bmm", "aten._grouped_mm", "transformers.grouped_mm_fallback")


@dataclass(frozen=True)
class Format:
    """How a matrix of (outputs, inputs) is stored and multiplied."""

    bits: int
    block: tuple[int | None, int | None]
    """The outputs and inputs that share a scale. `None` is all of them."""
    scale_bytes: float
    """For each block, with its zero point."""
    input_bytes: int = 0
    """For each input, as GPTQ has the number of its group."""
    fused: bool = False
    """Whether a GPU's kernel never unpacks the weight."""
    activations: torch.dtype | None = None
    """What the inputs are quantised to."""

    def scales_size(self, outputs: int, inputs: int) -> int:
        blocks = (
            math.ceil(size / (step or size)) for size, step in zip((outputs, inputs), self.block, strict=True)
        )
        return math.ceil(math.prod(blocks) * self.scale_bytes) + inputs * self.input_bytes


class _Context(NamedTuple):
    format: Format
    dtype: torch.dtype
    inputs_last: bool
    """Whether the last dimension is that of the layer's inputs."""


class PackedWeight(Tensor):
    """Products read it as it is packed. Any other op gets it unpacked, so a model's own code can run."""

    packed: Tensor
    scales: Tensor
    context: _Context

    @staticmethod
    def of(weight: Tensor, format: Format, dtype: torch.dtype, *, inputs_last: bool) -> "PackedWeight":
        """Return one on `meta` in place of a matrix, or of a stack of them."""
        *stack, outputs, inputs = weight.shape if inputs_last else weight.mT.shape
        shapes = (outputs, math.ceil(inputs * format.bits / 8)), (format.scales_size(outputs, inputs),)
        packed, scales = (torch.empty(*stack, *shape, dtype=torch.uint8, device="meta") for shape in shapes)
        return _wrap(packed, scales, _Context(format, dtype, inputs_last), weight.shape, weight.stride())

    def __tensor_flatten__(self) -> tuple[list[str], _Context]:
        return ["packed", "scales"], self.context

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], context: _Context, shape: Any, stride: Any) -> Tensor:
        return _wrap(inner["packed"], inner["scales"], context, shape, stride)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"PackedWeight({list(self.shape)}, {self.context.format.bits} bits)"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_subclass_overrides():
            return (_linear if func is functional.linear else func)(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, name = kwargs or {}, str(func).rpartition(".")[0]
        if isinstance(args[0], PackedWeight) and (view := _view(func, args, kwargs)) is not None:
            return view
        if name in _PRODUCTS:
            bias, (data, weight) = (args[0], args[1:3]) if name == "aten.addmm" else (None, args[:2])
            if isinstance(weight, PackedWeight) and not isinstance(data, PackedWeight):
                return _product(data, weight, bias)
        args, kwargs = map_leaves(PackedWeight, _unpacked, (args, kwargs))
        return func(*args, **kwargs)


def _wrap(packed: Tensor, scales: Tensor, context: _Context, shape: Any, stride: Any) -> PackedWeight:
    weight = strided_wrapper(PackedWeight, shape, stride, context.dtype, packed.device)
    weight.packed, weight.scales, weight.context = packed, scales, context
    vars(weight)["activations"] = context.format.activations  # as torchao's weights tell chunking
    return weight


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Multiply in the weight's own dtype, and in one product whatever the input's strides."""
    rows = input.reshape(-1, input.shape[-1]).to(weight.dtype)
    output = rows.mm(weight.t()) if bias is None else torch.addmm(bias.to(weight.dtype), rows, weight.t())
    output = output.view(*input.shape[:-1], len(weight))
    return output if input.dtype == weight.dtype else output.to(input.dtype)


def _view(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """Return the result of an op that leaves the weight packed, or `None` for any other."""
    weight: PackedWeight = args[0]
    parts, context, shape, stride = (
        (weight.packed, weight.scales),
        weight.context,
        weight.shape,
        weight.stride(),
    )
    if func in _SAME_DATA:
        return _wrap(*parts, context._replace(dtype=kwargs.get("dtype") or weight.dtype), shape, stride)
    rank = weight.dim()
    if func is aten.t.default or (
        func is aten.transpose.int and {args[1] % rank, args[2] % rank} == {rank - 2, rank - 1}
    ):
        sizes, steps = ((*each[:-2], each[-1], each[-2]) for each in (shape, stride))
        return _wrap(*parts, context._replace(inputs_last=not context.inputs_last), sizes, steps)
    picks_experts = (func is aten.select.int and args[1] == 0) or (
        func is aten.index.Tensor and len(args[1]) == 1 and args[1][0].dim() <= 1
    )
    if rank == 3 and picks_experts:
        packed, scales = (func(part, *args[1:]) for part in parts)
        return _wrap(packed, scales, context, (*packed.shape[:-2], *shape[1:]), stride[3 - packed.dim() :])
    return None


def _product(data: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """Backward multiplies along the outputs, for which every quantiser unpacks the weight."""
    format, is_forward = weight.context.format, not weight.context.inputs_last
    if not (is_forward or format.fused) and format.activations is torch.int8 and weight.dim() == 2:
        # LLM.int8() scales the unpacked weight in a pass of its own, by float32 factors.
        dense = _unpacked(weight).mul_(data.new_empty(len(weight), 1, dtype=torch.float32))
        return data.mm(dense) if bias is None else torch.addmm(bias, data, dense)
    kernel = (format.fused, format.activations) if is_forward else (False, None)
    experts = weight.shape[:-2].numel()
    return packed_product(data, weight.packed, weight.scales, bias, weight.shape[-1], experts, *kernel)  # type: ignore[no-any-return]


def _unpacked(weight: PackedWeight) -> Tensor:
    return unpack(weight.packed, weight.scales, weight.shape, weight.stride(), weight.dtype)  # type: ignore[no-any-return]
