"""From a rule's labels to the ways in which a call can be cut."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchtailor._torch.schema import Op, parameters
from torchtailor.ops.call import Backend, Call, tensors_in
from torchtailor.ops.dimensions.axis import Axis, Combiner
from torchtailor.ops.dimensions.halo import Tile
from torchtailor.ops.dimensions.rule import Dimensions, Label, Labels, Piece, Runner
from torchtailor.ops.dimensions.statistics import Statistics
from torchtailor.ops.registry import rule_of
from torchtailor.ops.traits import traits_of


@dataclass(frozen=True)
class Factor:
    """Where one factor lies in each tensor of a call."""

    op: Op
    size: int
    inputs: tuple[Axis | None, ...]
    outputs: tuple[Axis | Combiner, ...]
    shape: tuple[int, ...]
    runner: Runner | None = None
    unread: frozenset[int] = frozenset()
    random: bool = False
    copies: bool = False
    """Whether each piece makes a whole result of its own, and writes to no input even if the op does."""
    statistics: Statistics | None = None
    """If set, a piece needs the statistics of all pieces, and `Cut.run` is of no use."""
    mask: tuple[int, ...] | None = None
    """If set, a piece needs its part of a dropout mask of this shape, and `Cut.run` is of no use."""
    backend: Backend = "cpu"
    """The one that `runner` should suit."""

    def cut(self, part: Axis | None = None) -> "Cut":
        """Cut it all, or the `part` of it, whose `dim` is ignored."""
        part = part or Axis(0, self.size)
        inputs = tuple(place and _within(place, part) for place in self.inputs)
        outputs = tuple(_within(place, part) if isinstance(place, Axis) else place for place in self.outputs)
        return Cut(self, part, inputs, outputs)

    def cut_at(self, place: Axis | Combiner | None, wanted: Axis) -> "Cut | None":
        """The cut that gives `wanted` on the tensor where this factor lies at `place`, if there is one."""
        if not isinstance(place, Axis) or place.dim != wanted.dim or not place.covers:
            return None
        if wanted.outer % place.outer or wanted.inner % place.inner:
            return None
        part = wanted._replace(dim=0, outer=wanted.outer // place.outer, inner=wanted.inner // place.inner)
        if any(axis and not axis.covers for axis in self.inputs) and (part.outer, part.inner) != (1, 1):
            return None
        return self.cut(part)


def _within(place: Axis, part: Axis) -> Axis:
    if place.halo:
        return place
    outer, inner = place.outer * part.outer, place.inner * part.inner
    return Axis(place.dim, part.size, outer, inner, place.before + part.before, place.after + part.after)


@dataclass(frozen=True)
class Cut:
    """One way to run an op on pieces. The pieces are ranges that tile `range(size)`, none of them empty.

    The gradient of a whole input is the sum of the pieces' gradients. Pieces may be laid out differently
    from the whole, so that a view of the one can be a copy of the other.
    """

    factor: Factor
    part: Axis
    inputs: tuple[Axis | None, ...]
    """For each of `call.inputs`, where it is cut; `None` if every piece gets it whole."""
    outputs: tuple[Axis | Combiner, ...]
    """For each of `call.outputs`, where its pieces are joined, or how partial results combine."""

    @property
    def size(self) -> int:
        return self.part.size

    @property
    def plain(self) -> bool:
        """Whether `run` is just the op, with its other arguments as they were."""
        return self.factor.runner is None

    @property
    def random(self) -> bool:
        """Pieces match the whole only in distribution, and each needs numbers of its own."""
        return self.factor.random

    @property
    def unread(self) -> frozenset[int]:
        """Whole inputs that lend only their dtype and device, so that any piece of them serves too."""
        return self.factor.unread

    @property
    def reduces(self) -> bool:
        return not all(isinstance(output, Axis) for output in self.outputs)

    @property
    def differentiable(self) -> bool:
        """Not so for extremes: pieces would share the gradient of a tie otherwise than the whole does."""
        return "max" not in self.outputs and "min" not in self.outputs

    def run(self, start: int, stop: int, /, *args: Any, **kwargs: Any) -> Any:
        """A piece of the result, from the call's own arguments with the cut tensors replaced by pieces."""
        factor, first = self.factor, self.outputs[0]
        if factor.runner is None:
            return factor.op(*args, **kwargs)
        shape = first.shape(factor.shape, start, stop) if isinstance(first, Axis) else factor.shape
        return factor.runner(
            Call(factor.op, args, kwargs, backend=factor.backend), Piece(self.part, start, stop, shape)
        )


def cuts(call: Call) -> list[Cut]:
    """One for each factor whose pieces make up all the tensors that it is in. `call` needs its result."""
    return [f.cut() for f in factors(call) if all(axis is None or axis.covers for axis in f.inputs)]


def factors(call: Call, *, copying: bool = False) -> list[Factor]:
    """Those that can be cut, also through a slice. Reads only shapes and dtypes.

    Those whose pieces each need a copy of an input are left out, unless `copying`.
    """
    dimensions = _dimensions(call)
    if not dimensions.outputs:
        return []
    names, labels = zip(*_input_labels(call, dimensions), strict=True) if call.inputs else ((), ())
    places = _places([*call.inputs, *call.outputs], [*labels, *dimensions.outputs], dimensions, len(names))
    values = {parameter.name: call[parameter.name] for parameter in parameters(call.op)}
    written = traits_of(call.op).written_arguments(values)
    unread = {parameters(call.op)[key].name if isinstance(key, int) else key for key in dimensions.unread}
    found = []
    for label, axes in places.items():
        inputs = tuple(axes.get(index) for index in range(len(names)))
        outputs: Any = [
            axes.get(len(names) + i, dimensions.reduced.get(label)) for i in range(len(call.outputs))
        ]
        # A whole tensor would be written once for every piece.
        repeats = any(name in written and axis is None for name, axis in zip(names, inputs, strict=True))
        if None not in outputs and (copying if label in dimensions.copying else not repeats):
            found.append(
                Factor(
                    call.op,
                    next(iter(axes.values())).size,
                    inputs,
                    tuple(outputs),
                    tuple(call.outputs[0].shape),
                    dimensions.run.get(label),
                    frozenset(index for index, name in enumerate(names) if name in unread),
                    traits_of(call.op).draws_numbers(values),
                    label in dimensions.copying,
                )
            )
    return found


def halo_factors(call: Call) -> list[Factor]:
    """Those that only tiles can cut: a piece needs its neighbours' rows, or something of all pieces."""
    dimensions = _dimensions(call)
    if (
        not (dimensions.stencil or dimensions.statistics or dimensions.mask)
        or len(call.outputs) != 1
        or not call[0].numel()
    ):
        return []
    rank, shape, found = call[0].ndim, tuple(call.result.shape), []
    others = (None,) * (len(call.inputs) - 1)
    for dim in (dim for dim in range(rank) if len(shape) == rank and shape[dim] > 1):
        output = Axis(dim, shape[dim])
        factor = functools.partial(Factor, call.op, shape[dim], outputs=(output,), shape=shape)
        if dimensions.statistics and dim >= 2:
            found.append(factor(inputs=(output, *others), statistics=dimensions.statistics))
        elif dimensions.mask:
            found.append(factor(inputs=(output,), mask=dimensions.mask))
        elif dimensions.stencil and (stencil := dimensions.stencil(dim - rank)):
            source = Axis(dim, call[0].shape[dim], halo=stencil.halo) if stencil.halo else None
            runner = functools.partial(_run_tile, stencil.run, dim - rank, source)
            found.append(factor(inputs=(source, *others), runner=runner))
    return found


def _run_tile(
    run: Callable[[Call, Tile], Tensor], dim: int, source: Axis | None, call: Call, piece: Piece
) -> Tensor:
    offset = int(source.span(piece.start, piece.stop)[0]) if source else 0
    return run(call, Tile(dim, piece.start, piece.stop, offset))


def _dimensions(call: Call) -> Dimensions:
    rule = rule_of(call.op).dimensions if _is_static(call) else None
    return rule(call) if rule else Dimensions()


def _is_static(call: Call) -> bool:
    """Whether the call makes tensors, with no `out=` and no size that depends on values."""
    shapes = (tensor.shape for tensor in (*call.inputs, *call.outputs))
    return (
        bool(call.outputs)
        and all(type(size) is int for shape in shapes for size in shape)
        and not any(parameter.written and parameter.keyword_only for parameter in parameters(call.op))
    )


def _input_labels(call: Call, dimensions: Dimensions) -> Iterator[tuple[str, Labels]]:
    """The parameter and the labels of each of `call.inputs`."""
    names = [parameter.name for parameter in parameters(call.op)]
    given = {names[key] if isinstance(key, int) else key: labels for key, labels in dimensions.inputs.items()}
    for name, value in (*zip(names, call.args, strict=False), *call.kwargs.items()):
        if isinstance(value, Tensor):
            yield name, given.get(name, ())
        elif tensors_in(value):
            each = zip(value, given.get(name, [()] * len(value)), strict=True)
            yield from ((name, labels) for item, labels in each if isinstance(item, Tensor))


def _places(
    tensors: Sequence[Tensor], labels: Sequence[Labels], dimensions: Dimensions, inputs: int
) -> dict[Label, dict[int, Axis]]:
    """For each factor longer than 1 that the shapes bear out, its axis in each tensor that has it."""
    entries = [
        (index, dim, tensor.shape[dim], entry if isinstance(entry, tuple) else (entry,))
        for index, (tensor, own) in enumerate(zip(tensors, labels, strict=True))
        for dim, entry in zip(reversed(range(tensor.ndim)), reversed(own), strict=False)
        if entry is not None and tensor.shape[dim] != 1
    ][::-1]
    sizes = {product[0]: length for _, _, length, product in entries if len(product) == 1}
    sizes |= dimensions.sizes
    places: dict[Label, dict[int, Axis]] = defaultdict(dict)
    spoilt = set(dimensions.whole)
    for index, dim, length, product in entries:
        lengths = [sizes.get(label, 1) for label in product]
        for position, label in enumerate(product):
            outer, inner = math.prod(lengths[:position]), math.prod(lengths[position + 1 :])
            margins = dimensions.margins.get(label, (0, 0)) if index < inputs else (0, 0)
            axis = Axis(dim, lengths[position], outer, inner, *margins)
            if index in places[label] or axis.length(0, axis.extent) != length or axis.size < 2:
                spoilt.add(label)
            places[label][index] = axis
    ordered = sorted(places.items(), key=lambda item: (-max(item[1]), item[1][max(item[1])][::2]))
    return {label: axes for label, axes in ordered if label not in spoilt}
