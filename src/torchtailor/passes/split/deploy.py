"""Writes a split as files that run without torchtailor."""

import inspect
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from torchtailor._torch.dynamo import example_of
from torchtailor._torch.export import quiet
from torchtailor._torch.schema import Op
from torchtailor._torch.symbolic import bounds_of, expression_of
from torchtailor.errors import InputError, PlanError
from torchtailor.graph.state import model_tensors
from torchtailor.passes.split import onnx_runtime
from torchtailor.passes.split.backends import failure, memory_order
from torchtailor.passes.split.capture import ModelGraph, without_autocast
from torchtailor.passes.split.example import dtype_named, with_zeros, zeros
from torchtailor.passes.split.module import SplitModule
from torchtailor.passes.split.sizes import dynamic_dims
from torchtailor.passes.split.stitching import Cut, outer_nodes
from torchtailor.profiling.real_run import restored
from torchtailor.records.files import StrPath, as_path, existing
from torchtailor.records.folders import replacing
from torchtailor.records.manifest import FILE, Manifest, NamedTensor, PartFile, Program
from torchtailor.records.split import Part
from torchtailor.state.structure import Structure, attributes_of, build, flatten, is_mutable


class Source(NamedTuple):
    """One graph to write."""

    path: str
    captured: ModelGraph
    cut: Cut
    as_onnx: frozenset[str]
    """The names of the parts that become ONNX."""


def former_files(folder: StrPath) -> tuple[str, ...]:
    """Check the folder, and return the files of the export that it holds."""
    if not str(folder) or ((found := existing(folder)) and not found.is_dir()):
        raise InputError(f"Cannot export to {str(folder)!r}: it is not a folder.")
    if not existing(path := as_path(folder) / FILE):
        return ()
    try:
        return (*Manifest.FORMAT.load(Manifest, path).files, FILE)
    except InputError as error:
        raise InputError(
            f"Cannot export to {folder}, since that would overwrite its {FILE}. {error}"
        ) from None


def write(model: nn.Module, sources: Sequence[Source], folder: StrPath) -> None:
    with replacing(folder, former_files(folder), FILE) as draft:
        programs = [_Writer(source, draft, number).program() for number, source in enumerate(sources)]
        is_whole = not sources[0].path
        top = programs[0] if is_whole else Program("", {}, (), {}, False, None, (), {}, (), None)
        Manifest.FORMAT.save(
            Manifest(
                **vars(top),
                model=type(model).__name__,
                torch=str(torch.__version__),
                libraries=tuple(sorted({name for source in sources for name in _libraries(source)})),
                pieces=() if is_whole else tuple(programs),
                files=tuple(sorted(each.name for each in draft.iterdir())),
            ),
            draft / FILE,
        )


def _libraries(source: Source) -> set[str]:
    kept = {name for part in source.cut.parts if part.name not in source.as_onnx for name in part.nodes}
    ops = (node.target for node in source.captured.nodes if node.name in kept)
    return {op.namespace for op in ops if isinstance(op, Op)} - {"aten", "prims"}


class _Writer:
    """Calls a split whose parts only write themselves out, and follows the tensors by their identity.

    So the manifest has the wiring that `apply` has, whatever kind of model the graph came from.
    """

    def __init__(self, source: Source, folder: Path, number: int) -> None:
        self._source, self._folder, self._number = source, folder, number
        self._nodes = {node.name: node for node in source.captured.fx.nodes}
        self._names: dict[int, tuple[str, Tensor]] = {}
        self._taken: Counter[str] = Counter()
        self._own: dict[int, str] = {}
        self._state: dict[str, Tensor] = {}
        self._inputs: dict[str, NamedTensor] = {}
        self._sizes: dict[str, tuple[int, int | None]] = {}
        self._parts: list[PartFile] = []

    def program(self) -> Program:
        captured, cut, model = self._source.captured, self._source.cut, self._source.captured.model
        self._require_portable()
        split = SplitModule(captured, cut, None)
        for part in cut.parts:
            setattr(split, part.name, _StandIn(self, part, getattr(split, part.name)))
        before = model_tensors(model)
        for owner in (captured.root, model):
            self._own |= {id(tensor): slot.name for slot, tensor in model_tensors(owner).items()}
        constants = captured.exported.constants.values() if captured.exported else ()
        self._own = dict.fromkeys(map(id, constants), "constant") | self._own
        args, kwargs = call = with_zeros(captured.call, captured.home)
        _, blanks, objects = flatten(call)
        arguments = {name: self._tree(value, name) for name, value in _named(model, args, kwargs).items()}
        with restored(model, split), torch.no_grad(), without_autocast():
            output = split(*args, **kwargs)
            replaced = {s: t for s, t in model_tensors(model).items() if s in before and t is not before[s]}
            updates = {self._name(before[slot]): self._name(tensor) for slot, tensor in replaced.items()}
            if (
                captured.exported
                and captured.exported.assigned
                and not captured.exported.matches(model, *captured.call)
            ):
                raise self._refusal("its forward pass changes attributes that its graph depends on")
        returned = flatten(output).tensors
        if set(map(id, flatten((), blanks, objects).tensors)) - set(map(id, (*blanks, *returned))):
            raise self._refusal("it puts tensors into its arguments, and does not return them")
        result, state = self._tree(output), f"state_{self._number}.pt"
        if self._state:
            torch.save({name: t.detach().cpu() for name, t in self._state.items()}, self._folder / state)
        return Program(
            module=self._source.path,
            arguments=arguments,
            inputs=tuple(self._inputs.values()),
            sizes=self._sizes,
            writes_inputs=cut.writes_inputs,
            state=state if self._state else None,
            parts=tuple(self._parts),
            updates=updates,
            outputs=tuple(map(self._name, returned)),
            result=result,
        )

    def _require_portable(self) -> None:
        captured, parts = self._source.captured, self._source.cut.parts
        for node in outer_nodes(captured.fx, parts):
            if node.op != "get_attr" and any(map(dynamic_dims, node.all_input_nodes)):
                raise self._refusal(f"it returns {node.name}, a dynamic size, and files give only tensors")
        leaves = [
            {self._nodes[name].target for name in part.nodes if self._nodes[name].op == "call_module"}
            for part in parts
            if part.stateful
        ]
        for target, count in Counter(target for own in leaves for target in own).items():
            if count > 1 and list(captured.root.get_submodule(str(target)).buffers()):
                raise self._refusal(f"two parts would each update their own copy of {target}")

    def write_part(self, part: Part, module: GraphModule, given: Sequence[Any]) -> tuple[Any, ...]:
        """Write a part's file, and return stand-ins for its results."""
        inputs, nodes = flatten(tuple(given)), [self._nodes[each.node] for each in part.inputs]
        node_of = {id(value): node for value, node in zip(given, nodes, strict=True)}
        described = tuple(self._described(self._name(t), t, node_of.get(id(t))) for t in inputs.tensors)
        self._inputs |= {each.name: each for each in described if each.name in self._inputs}
        dims = [dynamic_dims(node_of[id(t)]) if id(t) in node_of else () for t in inputs.tensors]
        is_onnx = part.name in self._source.as_onnx
        file = f"{part.name.removeprefix('_run_on_')}.{'onnx' if is_onnx else 'pt2'}"
        flat = _OnTensors(module, inputs.structure)
        try:
            results = self._results(part, module, given)
            (_save_onnx if is_onnx else _save_pt2)(flat, inputs.tensors, dims, self._folder / file)
        except (OSError, PlanError):
            raise
        except Exception as error:
            raise failure(part, "export", error) from error
        outputs = []
        for crossing, value in zip(part.outputs, results, strict=True):
            node = self._nodes[crossing.node] if isinstance(value, Tensor) else None
            outputs += [self._described(self._add(t, crossing.node), t, node) for t in _tensors(value)]
        changed = [given[[each.node for each in part.inputs].index(name)] for name in part.written]
        runtime, written = onnx_runtime.NAME if is_onnx else "torch", tuple(map(self._name, changed))
        self._parts.append(PartFile(part.name, file, runtime, described, tuple(outputs), written))
        return (*results, *changed)

    def _results(self, part: Part, module: GraphModule, given: Sequence[Any]) -> Sequence[Any]:
        if all(each.dtype != "object" for each in part.outputs):
            home = self._source.captured.home
            return [zeros(each.shape, each.strides, dtype_named(each.dtype), home) for each in part.outputs]
        results = module(*given)[: len(part.outputs)]  # Only a run shows what a tuple holds.
        for crossing, value in zip(part.outputs, results, strict=True):
            if not all(
                isinstance(t, Tensor) for t in (value if isinstance(value, (tuple, list)) else [value])
            ):
                raise self._refusal(f"{crossing.node} is a Python value, and files give only tensors")
        flat = flatten(results)
        return build(flat.structure, [tensor.detach() for tensor in flat.tensors])[0]  # type: ignore[no-any-return]

    def _add(self, tensor: Tensor, wanted: str) -> str:
        name = wanted
        while self._taken[name]:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted] - 1}"
        self._taken[name] += 1
        self._names[id(tensor)] = name, tensor
        return name

    def _name(self, tensor: Tensor) -> str:
        """A tensor that is neither an input nor a part's result must be the model's, and joins the state."""
        if id(tensor) not in self._names:
            if id(tensor) not in self._own:
                raise self._refusal("it computes outside its graph, as a hook on a GraphModule does")
            self._state[self._add(tensor, self._own[id(tensor)])] = tensor
        return self._names[id(tensor)][0]

    def _described(self, name: str, tensor: Tensor, node: Node | None) -> NamedTensor:
        shape: list[Any] = list(tensor.shape)
        for dim in dynamic_dims(node) if node else ():
            size = example_of(node).shape[dim]  # type: ignore[arg-type]
            shape[dim] = str(expression := expression_of(size))
            if expression.is_Symbol:
                self._sizes[shape[dim]] = bounds_of(size)
        order = memory_order(tensor.shape, tensor.stride())
        return NamedTensor(name, tuple(shape), str(tensor.dtype).removeprefix("torch."), tuple(order))

    def _tree(self, value: Any, name: str | None = None, above: tuple[int, ...] = ()) -> Any:
        """Describe a result as JSON, or with `name` an argument, whose tensors then become inputs."""
        if isinstance(value, Tensor):
            if name is not None and id(value) not in self._names:
                added = self._add(value, name)
                self._inputs[added] = self._described(added, value, None)
            return {"tensor": self._name(value)}
        if (
            value is None
            or type(value) in (bool, int, str)
            or (type(value) is float and math.isfinite(value))
        ):
            return {"constant": value}
        if id(value) in above or not (isinstance(value, tuple) or is_mutable(type(value))):  # type: ignore[arg-type]
            return {"other": type(value).__name__ if id(value) in above else repr(value)[:80]}

        def child(key: Any, item: Any) -> Any:
            return self._tree(item, None if name is None else f"{name}.{key}", (*above, id(value)))

        if isinstance(value, (tuple, list)):
            return {
                "tuple" if isinstance(value, tuple) else "list": [child(*pair) for pair in enumerate(value)]
            }
        kind, items = ("dict", value) if isinstance(value, Mapping) else ("object", attributes_of(value))
        if odd := [key for key in items if type(key) not in (str, int)]:
            raise self._refusal(
                f"it has a dict with the key {odd[0]!r:.40}, which is neither text nor a number"
            )
        return {kind: [[key, child(key, item)] for key, item in items.items()]}

    def _refusal(self, cause: str) -> PlanError:
        name = self._source.path or type(self._source.captured.model).__name__
        return PlanError(f"Cannot export {name}: {cause}.")


class _StandIn(nn.Module):
    def __init__(self, writer: _Writer, part: Part, module: GraphModule) -> None:
        super().__init__()
        # A closure, so that restoring the split does not rewind the writer.
        self.forward = lambda *given: writer.write_part(part, module, given)


class _OnTensors(nn.Module):
    """A part that takes and returns only tensors. Its other inputs are built in."""

    def __init__(self, part: GraphModule, inputs: Structure) -> None:
        super().__init__()
        self.part, self._inputs, self.training = part, inputs, False

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = self.part(*build(self._inputs, inputs)[0])
        return tuple(tensor for result in results for tensor in _tensors(result))


def _tensors(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else list(value)


def _save_onnx(part: nn.Module, inputs: Sequence[Tensor], dims: onnx_runtime.Dims, path: Path) -> None:
    program = onnx_runtime.to_onnx(part, inputs, dims)
    _require_dynamic(program.exported_program, dims)
    with quiet():
        program.save(path, external_data=onnx_runtime.is_large(program))
    onnx_runtime.require_loadable(path)


def _save_pt2(part: nn.Module, inputs: Sequence[Tensor], dims: onnx_runtime.Dims, path: Path) -> None:
    program = onnx_runtime.exported(part, inputs, dims)
    _require_dynamic(program, dims)
    program.example_inputs = None  # They would be saved with it.
    with quiet(), path.open("wb") as file:
        torch.export.save(program, file)


def _require_dynamic(program: torch.export.ExportedProgram, dims: onnx_runtime.Dims) -> None:
    for node, wanted in zip(onnx_runtime.inputs_of(program), dims, strict=True):
        if lost := sorted(set(wanted).difference(dynamic_dims(node))):
            raise ValueError(f"dimension {lost[0]} of an input cannot stay dynamic")


def _named(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, those that may come by position first and in order."""
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    named = {names[place] if place < len(names) else f"args_{place}": arg for place, arg in enumerate(args)}
    defaults = {p.name: p.default for p in parameters}
    last = max((place for place, name in enumerate(names) if name in kwargs), default=-1)
    between = {name: kwargs.get(name, defaults[name]) for name in names[len(args) : last + 1]}
    return named | between | dict(kwargs)
