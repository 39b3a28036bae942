"""One export with symbolic sizes, which serves all the steps of decoding."""

import contextlib
import dataclasses
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from torchtailor._torch.symbolic import Formula, Symbolic, as_value, expression_of
from torchtailor.graph.export import Exported, ExportError, flatten_call
from torchtailor.graph.symbols import Symbols, counters_of, with_counters
from torchtailor.graph.template import Sizes, Template, UnknownSizeError
from torchtailor.ops.call import tensors_in
from torchtailor.passes.shard.copies import weightless
from torchtailor.passes.shard.problem import Capture, export_with_symbols
from torchtailor.passes.shard.regions import open_regions
from torchtailor.passes.shard.varying import ORIGINAL
from torchtailor.profiling.step import Step
from torchtailor.records.shard import Setting
from torchtailor.state.structure import Constant, Flat, build, references_in, with_constants

Values = dict[str, int]
"""By the name of a symbol."""


class CallSizes(NamedTuple):
    family: Hashable
    """All of a call but its values and its `numbers`. The batch, and the order in memory, belong to it."""
    numbers: tuple[int, ...]
    """The sizes of its tensors, and its counters."""
    dims: int
    """How many of those are sizes."""
    arguments: int
    """How many of the counters, from the first, are arguments themselves and not held by an object."""


def sizes_of(call: Flat) -> CallSizes | None:
    """Return `None` for a call that no template serves."""
    if not all(map(_is_in_order, call.tensors)):
        return None
    structure, counters = counters_of(call.structure)
    shapes = [tensor.shape for tensor in call.tensors]
    batch = next((shape[0] for shape in shapes if shape), None)
    kinds = tuple((len(shape), tensor.dtype) for shape, tensor in zip(shapes, call.tensors, strict=True))
    dims = list(itertools.chain.from_iterable(shapes))
    arguments = len(counters_of(call.structure._replace(records=()))[1])
    return CallSizes((structure, kinds, batch), (*dims, *counters), len(dims), arguments)


def _is_in_order(tensor: Tensor) -> bool:
    """Whether it is contiguous, or a slice or an expansion of such a tensor."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return False
    strides = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and step]
    return strides == sorted(strides, reverse=True)


def labels_of(calls: Sequence[CallSizes]) -> list[Hashable]:
    """Label the numbers that differ among these calls. Those that were equal in each get the same label."""
    columns = enumerate(zip(*(call.numbers for call in calls), strict=True))
    return [(at < calls[0].dims, column) if len(set(column)) > 1 else None for at, column in columns]


def resizer_for(
    step: Step, sizes: CallSizes, labels: Sequence[Hashable], setting: Setting, place: torch.device
) -> "Resizer":
    """An argument such as `logits_to_keep` may have to be a true `int`. Each value then gets a template."""
    arguments = range(sizes.dims, sizes.dims + sizes.arguments)
    fewer = [None if at in arguments else label for at, label in enumerate(labels)]
    if fewer != list(labels) and any(fewer):
        with contextlib.suppress(ExportError):
            return Resizer(step, sizes, labels, setting, place)
        labels = fewer
    return Resizer(step, sizes, labels, setting, place)


class Resizer:
    """A step without gradients, at any sizes for which the model's Python takes the same branches.

    Raises `ExportError` if that Python does more with its sizes than pass them on.
    """

    def __init__(
        self, step: Step, sizes: CallSizes, labels: Sequence[Hashable], setting: Setting, place: torch.device
    ) -> None:
        self.family, self._setting, self._place = sizes.family, setting, place
        self._step = dataclasses.replace(step, model=weightless(step.model))
        self._step = step = self._step_at(sizes.numbers)
        exported = self._exported = export_with_symbols(step, setting, place, labels)
        open_regions(exported.graph_module)
        call = flatten_call(step.args, step.kwargs)
        inputs, spare = exported.inputs[: len(call.tensors)], exported.inputs[len(call.tensors) :]
        plain = Capture(step, setting, place).source
        self._template = Template(exported.graph_module.graph, plain.fx, spare)
        lenders = [node.meta["val"] for node in spare]
        found = [size for node in inputs for size in node.meta["val"].shape]
        found += Symbols(call, labels).counters(lenders)
        rows = zip(found, labels, sizes.numbers, strict=True)
        numbers = [expression_of(number if label is None else size) for size, label, number in rows]
        # A symbol's value is that of the first number that is the symbol, but for a constant.
        self._places: dict[Any, tuple[int, int]] = {}
        for at, number in enumerate(numbers):
            offset, rest = number.as_coeff_Add()
            if rest.is_Symbol:
                self._places.setdefault(rest, (at, int(offset)))
        values = (value for node in self._template.nodes for value in tensors_in(node.meta.get("val")))
        extents = list(dict.fromkeys(expression_of(size) for value in values for size in value.shape))
        needed = (each.free_symbols for each in (*numbers, *extents, *self._template.conditions))
        if not self._places or not set().union(*needed) <= self._places.keys():
            raise ExportError("its code needs the very sizes, or has sizes that depend on values")
        self._numbers, self._conditions = Formula(numbers), Formula(self._template.conditions)
        self.extents = Formula(extents)
        """Gives the length of every dimension in the graph."""
        self._returned = self._returned_sizes()
        if (first := self.values_in(sizes)) is None:
            raise ExportError("its symbolic sizes do not describe the call")
        self.first = first
        """The values in the call that it was exported for."""
        # A symbol is no `int` to `isinstance`, so the code may have taken another branch.
        if self.capture(first).source.digest != plain.digest:
            raise ExportError("it runs other ops when its sizes are symbolic")

    def _returned_sizes(self) -> Formula | None:
        held = [each.value for each in references_in(self._exported.result) if isinstance(each, Constant)]
        parts = (
            value if isinstance(value, torch.Size) else (value.start, value.stop, value.step)
            for value in held
            if isinstance(value, (torch.Size, slice))
        )
        if any(isinstance(part, Symbolic) for each in parts for part in each):
            raise ExportError("it returns or stores a shape")
        sizes: list[Any] = []
        with_constants(self._exported.result, lambda value: sizes.append(value))
        symbolic = [size for size in sizes if isinstance(size, Symbolic)]
        return Formula.of_sizes(symbolic) if symbolic else None

    def values_in(self, sizes: CallSizes) -> Values | None:
        """Return the symbols' values in a call, or `None` if the template does not hold for it."""
        if sizes.family != self.family:
            return None
        values = {str(symbol): sizes.numbers[at] - offset for symbol, (at, offset) in self._places.items()}
        return values if self._numbers(values) == sizes.numbers and self.holds_at(values) else None

    def holds_at(self, values: Values) -> bool:
        try:
            return all(self._conditions(values))
        except ZeroDivisionError:  # another condition rules these values out
            return False

    def exported_at(self, exported: Exported, values: Values) -> Exported:
        """Return an export of this template with the counters that a call with these values leaves."""
        if self._returned is None:
            return exported
        given = iter(self._returned(values))
        result = with_constants(
            self._exported.result, lambda v: next(given) if isinstance(v, Symbolic) else v
        )
        return dataclasses.replace(exported, result=result)

    def capture(self, values: Values) -> Capture:
        """Return the step's graph at these sizes, without running the model."""
        known = {symbol: as_value(values[str(symbol)]) for symbol in self._places}
        try:
            graph = self._template.specialised(Sizes(self._template, known))
        except UnknownSizeError:
            raise ExportError("it has sizes that depend on values") from None
        copies = dict(zip(self._template.nodes, graph.nodes, strict=True))
        for node, copy in copies.items():
            copy.meta[ORIGINAL] = node
        exported = dataclasses.replace(
            self.exported_at(self._exported, values),
            graph_module=GraphModule(nn.Module(), graph),
            constants={copies[node]: tensor for node, tensor in self._exported.constants.items()},
            state={copies[node]: slot for node, slot in self._exported.state.items()},
            inputs=tuple(copies[node] for node in self._exported.inputs if node in copies),
        )
        capture = Capture(self._step_at(self._numbers(values)), self._setting, self._place, exported)
        if not all(ORIGINAL in node.meta for node in capture.source.ops):
            raise ExportError("it has batch norm in training mode")
        return capture

    def _step_at(self, numbers: Sequence[int]) -> Step:
        """Return the step with these numbers, on contiguous tensors without values."""
        structure, tensors, _ = flatten_call(self._step.args, self._step.kwargs)
        given = iter(numbers)
        blanks = [
            torch.empty([next(given) for _ in old.shape], dtype=old.dtype, device="meta") if old.ndim else old
            for old in tensors
        ]
        (args, named), _ = build(with_counters(structure, given), blanks)
        return dataclasses.replace(self._step, args=args, kwargs=dict(named))
