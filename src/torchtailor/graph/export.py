"""One call of a module, as a flat graph of ATen ops that are not decomposed."""

import contextlib
import re
import sys
import traceback
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from torchtailor._torch import checks
from torchtailor._torch import export as private
from torchtailor.errors import TraceError
from torchtailor.graph.origin import Locator, origin, user_line
from torchtailor.graph.state import MISSING, Slot, StateWatch, contents, model_tensors
from torchtailor.graph.symbols import Symbols
from torchtailor.graph.watch import watching
from torchtailor.state.settings import settings_of
from torchtailor.state.snapshot import borrowed
from torchtailor.state.structure import Constant, Flat, Structure, build, flatten

Keywords = Mapping[str, Any] | None


class ExportError(TraceError):
    """A module could not be exported. `module` is the path of the innermost one that was running."""

    def __init__(self, message: str, module: str = "") -> None:
        super().__init__(message)
        self.module = module


@dataclass(frozen=True)
class Exported:
    """The graph takes `constants`, `state` and `inputs`, in this order, and returns a tuple of tensors.

    It holds no weights, and is right only for calls that it `matches`. Every node has `meta["val"]`, and
    every placeholder `meta["kind"]`: "constant", "parameter", "buffer", "attribute" or "input".
    """

    graph_module: GraphModule
    constants: dict[Node, Tensor]
    """Tensors that the code wrote out, or reached outside the model."""
    state: dict[Node, Slot]
    """The model's tensors. A tied one appears once, under its first name."""
    inputs: tuple[Node, ...]
    """The distinct tensors among the arguments."""
    hooked: tuple[str, ...]
    """Submodules with forward hooks: the graph has their arithmetic, but not their other effects."""
    read: tuple[tuple[Tensor, Tensor], ...]
    """Tensors outside the model whose values the code read into Python, each with a copy of those."""
    _arguments: Hashable
    _model: Hashable
    result: Structure
    """What the call returns and assigns, and its arguments' objects as they are afterwards."""
    _changed_arguments: tuple[int, ...]
    _overwritten: dict[Slot, Constant | None]

    @property
    def assigned(self) -> tuple[Slot, ...]:
        """The attributes and buffers that the forward pass replaces."""
        return tuple(self._overwritten)

    def matches(self, model: nn.Module, args: Any = (), kwargs: Keywords = None) -> bool:
        """Whether shapes, dtypes, ties, flags, settings and other arguments are as they were at the export.

        Devices, the grad mode and autocast are for the caller to compare.
        """
        return (
            signature(args, kwargs) == self._arguments
            and _model_signature(model) == self._model
            and self.has_same_values(model)
        )

    def has_same_values(self, model: nn.Module) -> bool:
        """Whether the tensors that the code read, and the attributes that it replaced, are as they were."""
        return all(torch.equal(tensor, values) for tensor, values in self.read) and all(
            old == _guard(slot.table(model).get(slot.attribute, MISSING))
            for slot, old in self._overwritten.items()
        )

    def bind(self, model: nn.Module, args: Any = (), kwargs: Keywords = None) -> list[Tensor]:
        """The graph's arguments for this call, one for each placeholder."""
        modules = dict(model.named_modules(remove_duplicate=False))  # ten times as fast as `get_submodule`
        state = (getattr(modules[slot.module], slot.attribute) for slot in self.state.values())
        return [*self.constants.values(), *state, *flatten_call(args, kwargs).tensors]

    def run(
        self,
        model: nn.Module,
        args: Any = (),
        kwargs: Keywords = None,
        graph: Callable[..., Sequence[Tensor]] | None = None,
        replaced: Collection[Node] = (),
    ) -> Any:
        """Compute `model(*args, **kwargs)` with `graph`, or else with the exported graph.

        Like the model, it updates a cache among the arguments and assigns the model's attributes. Inputs
        that the call has `replaced` in their objects leave those at once. The graph gets each in a list, and
        frees it by taking it out.
        """
        tensors: list[Any] = self.bind(model, args, kwargs)
        structure, objects = flatten_call(args, kwargs)[::2]
        values, first = list(tensors), len(tensors) - len(self.inputs)
        if replaced:
            for at in (at for at, node in enumerate(self.inputs, first) if node in replaced):
                values[at], tensors[at] = [tensors[at]], None
            build(structure, tensors[first:], objects, self._changed_arguments)
        results = (graph or self.graph_module)(*values)
        tensors = [*tensors[len(self.constants) :], *results]
        (output, assigned), _ = build(self.result, tensors, objects, self._changed_arguments)
        for slot, value in zip(self._overwritten, assigned, strict=True):
            if value is MISSING:
                slot.table(model).pop(slot.attribute, None)
            else:
                slot.table(model)[slot.attribute] = value
        return output


def export(
    model: nn.Module,
    args: Any = (),
    kwargs: Keywords = None,
    *,
    train: bool | None = None,
    autocast: torch.dtype | None = None,
    device: torch.device | str | None = None,
    root_hooks: bool = True,
    dynamic: bool | Sequence[Sequence[int]] = False,
    symbols: Sequence[Hashable] = (),
) -> Exported:
    """Reads no values, allocates no activations and leaves the model and the arguments as they were.

    `train` is a step's; `None` keeps the present flags and grad mode. Autocast, given here or already on,
    shows in the values' dtypes but adds no nodes: run the graph under it too. `meta` tensors stand for
    tensors on `device`, which by default is where the others are, or the CPU. A graph that is to stand in
    for `model.forward` needs `root_hooks=False`, or the model's own hooks would run twice. With
    `dynamic`, the inputs' sizes are symbolic, or the dimensions that it lists for each: see `graph.template`.
    With `symbols`, only the numbers that have a label there are, and `inputs` ends with their lenders: see
    `graph.symbols`.
    """
    checks.graph_capture()
    with borrowed(model):
        if train is not None and not (train and model.training):
            model.train(train)
        capture = _Capture(model, flatten_call(args, kwargs), root_hooks, symbols)
        tensors = [*capture.state.values(), *capture.call.tensors]
        place = torch.device(device or next((t.device for t in tensors if not t.is_meta), "cpu"))
        with (
            torch.set_grad_enabled(torch.is_grad_enabled() if train is None else train),
            torch.autocast(place.type, autocast) if autocast else contextlib.nullcontext(),
        ):
            program = capture.export(tensors, place, dynamic)
        return _package(program, capture)


def signature(args: Any = (), kwargs: Keywords = None) -> Hashable:
    """Return a key that is equal for calls which differ only in their tensors' values and devices."""
    return _describe(flatten_call(args, kwargs))


def flatten_call(args: Any, kwargs: Keywords) -> Flat:
    """Flatten a call so that its tensors come in the order of a graph's inputs."""
    positional = (args,) if isinstance(args, Tensor) else tuple(args)
    return flatten((positional, tuple((kwargs or {}).items())))


def _describe(flat: Flat) -> Hashable:
    return flat.structure, tuple((t.shape, t.stride(), t.dtype, t.requires_grad) for t in flat.tensors)


def _model_signature(model: nn.Module) -> Hashable:
    state = model_tensors(model)
    flags = tuple(module.training for module in model.modules())
    return (
        tuple(state),
        _describe(flatten(tuple(state.values()))),
        flags,
        repr(settings_of(model.modules(), complete=True)),
    )


def _guard(value: Any) -> Constant | None:
    return None if isinstance(value, Tensor) else Constant(value)


class _Capture:
    """Runs the model as a function of tensors, its own among them, and notes what else it did."""

    def __init__(self, model: nn.Module, call: Flat, root_hooks: bool, symbols: Sequence[Hashable]) -> None:
        self.symbols = Symbols(call, symbols)
        self.function = model if root_hooks else model.forward
        self.model, self.call, self.locator = model, call, Locator(model)
        self.slots = model_tensors(model)
        self.outsiders: list[Tensor] = []
        """Tensors that the model reached through a list, a closure or a global."""
        self.read: list[Tensor] = []
        first = {id(tensor): slot for slot, tensor in reversed(self.slots.items())}
        self.state = {slot: tensor for slot, tensor in self.slots.items() if first[id(tensor)] == slot}

    def export(
        self, examples: Sequence[Tensor], device: torch.device, dynamic: bool | Sequence[Sequence[int]]
    ) -> torch.export.ExportedProgram:
        trace = self._trace
        every = [range(tensor.dim()) for tensor in self.call.tensors]
        dims = every if dynamic is True else dynamic or self.symbols.dims
        free = [dict.fromkeys(each, torch.export.Dim.AUTO) for each in dims]
        shapes = ((*[None] * len(self.state), *free),) if any(dims) else None

        class Function(nn.Module):
            def forward(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
                return trace(tensors)

        try:
            with private.quiet():
                program = torch.export.export(
                    Function(),
                    (private.fake_like([*examples, *self.symbols.lenders], device),),
                    dynamic_shapes=shapes,
                    strict=False,
                )
        except ExportError:
            raise
        except Exception as error:
            raise self._explain(error) from error
        if (found := self.locator.custom_backward) and torch.is_grad_enabled():
            path = found.calls[-1].path if found.calls else ""
            raise self._error(path, found.source, "a graph would lose this autograd.Function's backward")
        return program

    def _trace(self, tensors: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        stand_ins = dict(zip(map(id, self.state.values()), tensors, strict=False))
        count = len(self.state) + len(self.call.tensors)
        tensors, inputs, lenders = tensors[:count], tensors[len(self.state) : count], tensors[count:]
        (args, keywords), objects = build(self.symbols.bind(self.call.structure, inputs, lenders), inputs)
        before = flatten((), tensors, objects).structure
        self.locator.entry = sys._getframe()
        watch = private.watch_tracer(self.locator.mark, self.locator.inside, self.outsiders.append)
        with borrowed(self.model), watch:
            original, state = contents(self.model), StateWatch(self.model)
            for slot, tensor in self.slots.items():
                slot.table(self.model)[slot.attribute] = stand_ins[id(tensor)]
            old = contents(self.model)
            try:
                with watching(self.model, old, self.read):
                    output = self.function(*args, **dict(keywords))
            except Exception as error:
                private.drop_partial_graph(error)
                raise self._explain(error) from error
            if slots := state.mutated():
                raise self._error("", "", f"its forward pass adds to or changes `{slots[0].name}`")
            assigned = _assignments(old, contents(self.model))
            after = flatten((output, tuple(assigned.values())), tensors, objects)
        self.result = after.structure
        self.overwritten = {slot: _guard(original.get(slot, MISSING)) for slot in assigned}
        self.changed = tuple(i for i, record in enumerate(before.records) if record != self.result.records[i])
        return tuple(after.tensors[len(tensors) :])

    def _explain(self, error: Exception) -> ExportError:
        source = user_line(reversed(list(traceback.walk_tb(error.__traceback__))))
        cause = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        if "DataDependent" in type(error).__name__:
            cause = "what it does next depends on a tensor's values (torch.where and torch.cond do export)"
        return self._error(self.locator.failures.get(error, ""), source, cause)

    def _error(self, path: str, source: str, cause: str) -> ExportError:
        name = type(self.model.get_submodule(path)).__name__
        where = f"module {path!r} ({name})" if path else name
        return ExportError(
            f"Cannot export {where}: {cause}."
            + (f"\n  at {source}" if source else "")
            + "\nCheck that the model runs on these inputs; if it does, pass a submodule without this code.",
            path,
        )


def _assignments(old: dict[Slot, Any], new: dict[Slot, Any]) -> dict[Slot, Any]:
    values = {slot: (old.get(slot, MISSING), new.get(slot, MISSING)) for slot in {**old, **new}}
    return {slot: after for slot, (before, after) in values.items() if after is not before}


def _package(program: torch.export.ExportedProgram, capture: _Capture) -> Exported:
    graph_module, model = program.graph_module, capture.model
    placeholders = graph_module.graph.find_nodes(op="placeholder")
    specs = zip(placeholders, program.graph_signature.input_specs, strict=True)
    constants: dict[Node, Any] = {node: program.constants[spec.target] for node, spec in specs if spec.target}
    rest = placeholders[len(constants) :]
    state = dict(zip(rest, capture.state, strict=False))
    for node in placeholders:
        kind = node.meta["kind"] = (
            state[node].kind if node in state else "constant" if node in constants else "input"
        )
        name = f"{kind[0]}_{state[node].name}" if node in state else f"{kind}_0"
        private.rename_placeholder(node, re.sub(r"\W", "_", name, flags=re.ASCII))
    _reconnect(constants, state, capture)
    _tidy(graph_module)
    return Exported(
        graph_module,
        constants,
        state,
        tuple(rest[len(state) :]),
        tuple(path for path, module in model.named_modules() if path and private.has_hooks(module)),
        tuple((tensor, tensor.detach().clone()) for tensor in capture.read),
        _describe(capture.call),
        _model_signature(model),
        capture.result,
        capture.changed,
        capture.overwritten,
    )


def _reconnect(constants: dict[Node, Tensor], state: dict[Node, Slot], capture: _Capture) -> None:
    """Export detaches the tensors that it lifts, though they may need gradients or be the model's own."""

    def place(tensor: Tensor) -> Hashable:
        return private.storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()

    originals = {place(tensor): tensor for tensor in capture.outsiders}
    placeholders = {id(capture.state[slot]): node for node, slot in state.items()}
    for node, lifted in list(constants.items()):
        constants[node] = original = originals.get(place(lifted), lifted)
        if id(original) in placeholders:
            node.replace_all_uses_with(placeholders[id(original)])
            node.graph.erase_node(node)
            del constants[node]


def _tidy(graph_module: GraphModule) -> None:
    """Drop export's checks of dtypes, and give each autocast or no-grad region the origin of its first op."""
    for node in list(graph_module.graph.nodes):
        if str(node.target) == "aten._assert_tensor_metadata.default":
            graph_module.graph.erase_node(node)
        elif str(node.target) == "aten.detach_.default" and "lift_fresh" in str(node.args[0].target):
            node.replace_all_uses_with(node.args[0])  # `torch.tensor` leaves this false write behind.
            graph_module.graph.erase_node(node)
        elif node.op == "get_attr" and isinstance(body := getattr(graph_module, node.target), GraphModule):
            _tidy(body)
            if first := next((inner for inner in body.graph.nodes if inner.op == "call_function"), None):
                for user in (node, *node.users):
                    user.meta.setdefault("origin", origin(first))
        elif "origin" not in node.meta and node.op == "call_function" and node.all_input_nodes:
            node.meta["origin"] = origin(node.all_input_nodes[0])
    graph_module.recompile()
