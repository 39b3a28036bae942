"""Finds the ops that ONNX Runtime takes, by running each there and comparing its values with PyTorch's."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate, map_arg

from torchtailor._torch.export import MODE_SWITCHES, quiet
from torchtailor._torch.schema import Op
from torchtailor.graph.calls import attribute_of
from torchtailor.graph.state import model_tensors
from torchtailor.ops.call import tensors_in
from torchtailor.passes.calls import copy_call
from torchtailor.passes.split import onnx_runtime
from torchtailor.passes.split.capture import ModelGraph, placeholder_values, without_autocast
from torchtailor.passes.split.facts import Facts, OnGhosts, TensorInfo, layouts_in
from torchtailor.passes.split.placement import asks_for_size
from torchtailor.profiling.real_run import restored
from torchtailor.state.structure import flatten

UNTAKEN = "ONNX Runtime does not take it"
WRONG = "ONNX Runtime gives other values for it than PyTorch"
UNTRIED = "no inputs were found to try it on"

_BATCH_BYTES = 2**28
# For one op, as a share of its largest result. Where terms cancel, its inputs set the scale.
_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 1e-2}
_SHARE_OF_INPUTS = 1e-2
# Nobody knows which integers an op accepts, so PyTorch is offered these until it runs.
_INTEGERS = ((-7, -3, -2, -1, 1, 2, 3, 5), (0, 1, 2, 3), (1, 2, 3), (0, 1), (1,), (0,))
_SMALL = 64


class _Run(NamedTuple):
    inputs: list[Tensor]
    results: Sequence[Tensor]


class _Probe(NamedTuple):
    """One node on inputs of its own, with what PyTorch gave for them."""

    nodes: list[Node]
    """All that are the same op on the same shapes."""
    module: GraphModule
    runs: list[_Run]


def refusals(captured: ModelGraph, nodes: Sequence[Node], facts: Facts) -> dict[Node, str]:
    """Return the nodes that ONNX Runtime must not have, each with the reason."""
    onnx_runtime.require_installed()
    trial = _Trial(captured, facts)
    kinds: dict[Hashable, list[Node]] = {}
    for node in nodes:
        layouts = _layouts(node, facts)
        if not onnx_runtime.DTYPES.issuperset(layout.dtype for layout in layouts):
            trial.refused[node] = UNTAKEN
        elif layouts_in(facts[node].value):
            kinds.setdefault(_kind(captured.root, node, facts, exact=True), []).append(node)
        elif not node.users or node.target in MODE_SWITCHES or (layouts and not asks_for_size(node)):
            trial.refused[node] = UNTAKEN  # An ONNX graph has neither effects nor Python numbers.
    waiting = {alike[0]: alike for alike in kinds.values()}
    with quiet(), without_autocast(), torch.no_grad():
        if waiting and _has_values(captured):
            _run_for_real(captured, lambda node, value_of: trial.add(waiting.pop(node, []), value_of))
        for alike in waiting.values():
            trial.add(alike, None)
        trial.flush()
    return trial.refused


def _has_values(captured: ModelGraph) -> bool:
    tensors = (*model_tensors(captured.root).values(), *flatten(captured.graph_call()).tensors)
    return not any(tensor.is_meta for tensor in tensors)


def _run_for_real(captured: ModelGraph, before: Callable[[Node, Callable[[Node], Any]], None]) -> None:
    class Real(OnGhosts):
        def value_of(self, node: Node) -> Any:
            before(node, self.env.__getitem__)
            try:
                return super().value_of(node)
            except Exception as error:
                raise _Stopped from error

    # An example may be good for its shapes alone. The remaining ops then get drawn inputs.
    with restored(captured.root), contextlib.suppress(_Stopped):
        Real(captured.root, {}).call(placeholder_values(captured.root, *copy_call(*captured.graph_call())))


class _Stopped(Exception):
    pass


class _Trial:
    """Collects probes, and tries them many to a session."""

    def __init__(self, captured: ModelGraph, facts: Facts) -> None:
        self.refused: dict[Node, str] = {}
        self._captured, self._facts = captured, facts
        self._probes: list[_Probe] = []
        self._bytes = 0
        self._generator = torch.Generator().manual_seed(0)

    def add(self, nodes: list[Node], value_of: Callable[[Node], Any] | None) -> None:
        """`value_of` gives the operands that the first node has in the example call."""
        if not nodes:
            return
        module, operands = self._module_of(nodes[0])
        layouts = [layout for each in operands for layout in layouts_in(self._facts[each].value)]
        real = None if value_of is None else [t for each in operands for t in tensors_in(value_of(each))]
        with without_autocast():
            runs = list(self._runs(nodes[0], module, layouts, real))
        if not runs:
            self.refused |= dict.fromkeys(nodes, UNTRIED)
            return
        self._probes.append(_Probe(nodes, module, runs))
        self._bytes += sum(tensor.nbytes for tensor in (*runs[0].inputs, *runs[0].results))
        if self._bytes > _BATCH_BYTES:
            self.flush()

    def flush(self) -> None:
        """Try all probes in one graph, which is halved for as long as it fails."""
        kinds: dict[Hashable, list[_Probe]] = {}
        for probe in self._probes:
            kind = _kind(self._captured.root, probe.nodes[0], self._facts, exact=False)
            kinds.setdefault(kind, []).append(probe)
        self._probes, self._bytes = [], 0
        pending = [sorted(kinds.values(), key=lambda alike: str(alike[0].nodes[0].target))] if kinds else []
        while pending:
            groups = pending.pop()
            probes = [probe for group in groups for probe in group]
            try:
                self.refused |= {node: WRONG for probe in _wrong(probes) for node in probe.nodes}
            except Exception:
                if len(groups) == 1:
                    self.refused |= {node: UNTAKEN for probe in probes for node in probe.nodes}
                else:
                    pending += [groups[: len(groups) // 2], groups[len(groups) // 2 :]]

    def _module_of(self, node: Node) -> tuple[GraphModule, list[Node]]:
        """Build a module of one node, which returns its results and the operands that it writes to."""
        graph, facts, numbers = Graph(), self._facts, itertools.count()

        def stand_in(value: Any) -> Any:
            if type(value) is TensorInfo:
                return graph.placeholder(f"input_{next(numbers)}")
            return [stand_in(item) for item in value] if type(value) is list else value

        given = {each: stand_in(facts[each].value) for each in node.all_input_nodes}
        for each in node.all_input_nodes:
            if each.op == "get_attr" and not facts[each].is_tensor:  # a subgraph
                given[each] = graph.node_copy(each)
        result = graph.create_node(
            node.op, node.target, *map_arg((node.args, node.kwargs), given.__getitem__)
        )
        written = [given[each] for each in self._captured.effects.writes(node)]
        graph.output(graph.call_function(tensors_in, ([result, *written],)))
        module = GraphModule(self._captured.root, graph)
        if any(tensor.is_meta for tensor in model_tensors(module).values()):  # a leaf module's weights
            module = copy.deepcopy(module).to_empty(device="cpu")
            for weight in model_tensors(module).values():
                weight.copy_(torch.rand(weight.shape, generator=self._generator) + 0.5)
        return module, node.all_input_nodes

    def _runs(
        self, node: Node, module: GraphModule, layouts: list[TensorInfo], real: list[Tensor] | None
    ) -> Iterator[_Run]:
        """Run the op in PyTorch: on the example's values, and on drawn ones, since those may all be zeros."""
        if real is not None:
            yield from _attempt(
                module, [_like(layout, each).copy_(each) for layout, each in zip(layouts, real, strict=True)]
            )
        is_custom = isinstance(node.target, Op) and node.target.namespace != "aten"
        if real is not None and is_custom:  # Its kernel may not check its inputs.
            return
        is_pointwise = _is_pointwise(node)
        sizes = [layouts]
        if real is None and sum(layout.nbytes for layout in layouts) > _BATCH_BYTES:
            sizes.insert(0, list(map(_shrunk, layouts)))
        keeps_integers = real is not None and not is_pointwise
        has_integers = any(not layout.dtype.is_floating_point for layout in layouts)
        choices = _INTEGERS[-1:] if is_custom or keeps_integers or not has_integers else _INTEGERS
        for own, integers in itertools.product(sizes, choices):
            drawn = [self._drawn(layout, integers, is_pointwise, is_custom) for layout in own]
            for tensor, actual in zip(drawn, real or (), strict=False):
                if keeps_integers and not tensor.is_floating_point():  # Indices have rules of their own.
                    tensor.copy_(actual)
            if runs := _attempt(module, drawn):
                yield from runs
                return

    def _drawn(
        self, layout: TensorInfo, integers: Sequence[int], is_pointwise: bool, is_custom: bool
    ) -> Tensor:
        made, generator = _like(layout, None), self._generator
        if layout.dtype is torch.bool:
            made.random_(2, generator=generator)
        elif not layout.dtype.is_floating_point:
            made.copy_(
                torch.tensor(integers)[torch.randint(len(integers), layout.shape, generator=generator)]
            )
        elif is_custom:
            made.uniform_(generator=generator)
        else:
            made.normal_(generator=generator)
            if is_pointwise and made.is_contiguous():  # Rounding and signs differ at halves and at zero.
                made.view(-1)[: 2 * _SMALL : 2].mul_(4).round_().div_(2)
        return made.to(self._captured.home)


def _like(layout: TensorInfo, actual: Tensor | None) -> Tensor:
    options: dict[str, Any] = {"dtype": layout.dtype, "device": "cpu" if actual is None else actual.device}
    shape = layout.shape if actual is None else actual.shape
    if layout.is_dense and shape == layout.shape:
        return torch.empty_strided(shape, layout.strides, **options)
    return torch.empty(shape, **options)


def _shrunk(layout: TensorInfo) -> TensorInfo:
    """Sizes that were equal stay equal, and keep their remainders by powers of two."""
    shape = tuple(size if size <= _SMALL else _SMALL + size % _SMALL for size in layout.shape)
    return layout._replace(shape=shape, strides=torch.empty(shape, device="meta").stride())


def _attempt(module: GraphModule, inputs: list[Tensor]) -> list[_Run]:
    try:
        return [_Run(inputs, module.forward(*(tensor.clone() for tensor in inputs)))]
    except Exception:
        return []


def _is_pointwise(node: Node) -> bool:
    name = str(getattr(node.target, "__name__", node.target)).partition(".")[0].strip("_")
    packet = getattr(torch.ops.aten, name, None) if node.op != "call_module" else None
    overloads = [getattr(packet, each) for each in packet.overloads()] if callable(packet) else []
    return name == "floor_divide" or any(torch.Tag.pointwise in op.tags for op in overloads)


class _SideBySide(nn.Module):
    def __init__(self, probes: Sequence[_Probe]) -> None:
        super().__init__()
        self.probes = nn.ModuleList(probe.module for probe in probes)
        self.counts = [len(probe.runs[0].inputs) for probe in probes]

    def forward(self, *inputs: Tensor) -> list[Tensor]:
        given = iter(inputs)
        pairs = zip(self.probes, self.counts, strict=True)
        return [result for probe, count in pairs for result in probe(*itertools.islice(given, count))]


def _wrong(probes: Sequence[_Probe]) -> list[_Probe]:
    """Run the probes in one session, and return those whose values differ."""
    examples = [tensor for probe in probes for tensor in probe.runs[0].inputs]
    session, wrong = onnx_runtime.Session(onnx_runtime.to_onnx(_SideBySide(probes), examples), tf32=False), []
    for number in range(max(len(probe.runs) for probe in probes)):
        runs = [probe.runs[min(number, len(probe.runs) - 1)] for probe in probes]
        found = iter(session(*(tensor for run in runs for tensor in run.inputs)))
        for probe, run in zip(probes, runs, strict=True):
            if not _agree([next(found) for _ in run.results], run):
                wrong.append(probe)
    return wrong


def _agree(found: list[Tensor], run: _Run) -> bool:
    dtypes = {tensor.dtype for tensor in (*run.inputs, *run.results)}
    tolerance = max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)

    def within(floor: float) -> bool:
        pairs = zip(found, run.results, strict=True)
        return all(onnx_runtime.agrees(mine, expected, tolerance, floor) for mine, expected in pairs)

    return within(0.0) or within(_SHARE_OF_INPUTS * max(map(onnx_runtime.magnitude, run.inputs), default=0.0))


def _layouts(node: Node, facts: Facts) -> list[TensorInfo]:
    return [layout for each in (node, *node.all_input_nodes) for layout in layouts_in(facts[each].value)]


def _kind(root: GraphModule, node: Node, facts: Facts, *, exact: bool) -> Hashable:
    """Describe all that a node's values depend on. Unless `exact`, without sizes and other numbers."""
    options: list[str] = []

    def note(value: Any) -> None:
        if isinstance(value, Node) and value.op == "get_attr" and not facts[value].is_tensor:
            options.append(str(getattr(attribute_of(root, value), "code", "")))
        elif isinstance(value, Node):
            options.append(repr(facts[value].value) if exact else "")
        else:
            options.append(repr(value) if exact or type(value) not in (int, float) else "")

    map_aggregate((node.args, node.kwargs), note)
    target = repr(attribute_of(root, node)) if node.op == "call_module" else node.target
    ranks = tuple((len(layout.shape), layout.dtype) for layout in _layouts(node, facts))
    return target, tuple(node.kwargs), tuple(options), ranks
