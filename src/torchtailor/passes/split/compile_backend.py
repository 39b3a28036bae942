"""The `torch.compile` back end "torchtailor", which splits each graph that Dynamo captures."""

import dataclasses
import inspect
import re
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from torchtailor._torch.dynamo import example_of, is_module_state, lowered
from torchtailor._torch.splitting import copy_of
from torchtailor.errors import InputError, SplitWarning, TailorError
from torchtailor.graph.effects import Effects
from torchtailor.graph.origin import ModuleCall, Origin
from torchtailor.ops.call import tensors_in
from torchtailor.passes.split import onnx_runtime
from torchtailor.passes.split.backends import Backend, target_for
from torchtailor.passes.split.capture import capture
from torchtailor.passes.split.division import Options, checked_options, divide
from torchtailor.passes.split.module import SplitModule, share_memory
from torchtailor.passes.split.stitching import Cut
from torchtailor.passes.split.support import as_op
from torchtailor.passes.split.weights import WeightWatch
from torchtailor.runtime import threads
from torchtailor.units import suggestion

_OPTIONS = (*inspect.signature(checked_options).parameters, "frozen")
# Dynamo names a module by the expression that reached it, like `L['self'].blocks[0]`.
_FRAME_VARIABLE = re.compile(r"^[LG]\[[^]]*\]\.?")
_ITEM = re.compile(r"(?:\._modules)?\['?([^]']*)'?\]")


def compile_graph(
    graph_module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Split one of Dynamo's graphs. `options` are those of `split`, and `frozen` as for `apply`."""
    try:
        settings = _settings(dict(options or {}), mode)
    except TailorError as error:
        return _raising(error)
    return _CompiledGraph(graph_module, example_inputs, settings).run


def _raising(error: TailorError) -> Callable[..., Any]:
    """Dynamo would wrap an error of the back end in its own, but not one of the call."""

    def call(*inputs: Any) -> Any:
        raise error

    return call


class _Settings(NamedTuple):
    options: Options
    backend: Backend
    frozen: bool


def _settings(given: dict[str, Any], mode: str | None) -> _Settings:
    if mode not in (None, "default"):
        raise InputError(f"mode={mode!r} is Inductor's. The torchtailor back end takes only options=.")
    for name in given.keys() - set(_OPTIONS):
        raise InputError(
            f"Unknown option {name!r}.{suggestion(str(name), _OPTIONS)} There are {', '.join(_OPTIONS)}."
        )
    frozen, backend = bool(given.pop("frozen", False)), given.setdefault("backend", onnx_runtime.NAME)
    options = checked_options(**given)
    # A name like "norm" may be a module's as well as an op's.
    exclude = (*options.exclude, *(as_op(each) for each in options.exclude if isinstance(each, str)))
    for name in (*exclude, *(each for group in options.together for each in group)):
        if (
            isinstance(name, str)
            and name.startswith("aten.")
            and not hasattr(torch.ops.aten, name.split(".")[1])
        ):
            raise InputError(f"torch has no op {name!r}.")
    options = dataclasses.replace(options, exclude=exclude, is_fragment=True)
    target_for(backend)  # checks that this machine has it
    return _Settings(options, backend, frozen)


class _Built(NamedTuple):
    split: SplitModule
    built_in: list[int]
    """The positions of the inputs that the parts hold as weights."""
    passed: list[int]
    watch: WeightWatch
    writes_inputs: bool


class _CompiledGraph:
    """Runs one graph as parts, which are made at its first call.

    Dynamo passes weights as inputs, and a back end is faster with them built in. So they are built in, and
    again after they change. Those that change a second time are in training, or belong to several modules
    that share this code, and stay inputs from then on.
    """

    def __init__(self, graph_module: fx.GraphModule, examples: Sequence[Any], settings: _Settings) -> None:
        self.eager, self._settings = graph_module, settings
        self._built: _Built | None = None
        self._has_changed = self._has_warned = False
        placeholders = graph_module.graph.find_nodes(op="placeholder")
        self._weights = {place for place, node in enumerate(placeholders) if is_module_state(node)}
        results = [example_of(node) if isinstance(node, fx.Node) else node for node in _results(graph_module)]
        self.differentiable = [isinstance(each, Tensor) and each.requires_grad for each in results]
        self.obstacle = ""
        """Why the graph runs in PyTorch, if it does."""
        if torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda"):
            self.obstacle = "it is called under autocast"
        elif (graph := lowered(graph_module, examples)) is None:
            self.obstacle = "it changes the grad mode"
        else:
            self._graph, effects = graph, Effects(graph)
            _name_modules(graph.graph)
            inputs = graph.graph.find_nodes(op="placeholder")
            self._weights -= {place for place, node in enumerate(inputs) if effects.writers(node)}
            if any(self.differentiable) and not _can_run_twice(graph, effects):
                self.obstacle = "it needs gradients. For inference, call eval() and use torch.no_grad()"

    def run(self, *inputs: Any) -> Any:
        if self.obstacle:
            if not self._has_warned:
                self._has_warned = True
                message = f"A compiled graph runs in PyTorch, and not on its back end: {self.obstacle}."
                warnings.warn(message, SplitWarning, stacklevel=2)
            return self.eager(*inputs)
        return _Recomputed.apply(self, *inputs) if any(self.differentiable) else self.infer(inputs)

    def infer(self, inputs: Sequence[Any]) -> Any:
        built = self._built
        if built is None or _changed(built, inputs):
            with threads.alone():
                built = self._build(inputs)
        passed = [inputs[place] for place in built.passed]
        if built.writes_inputs and share_memory(tensors_in(passed)):  # Copies would miss each other's writes.
            return self.eager(*inputs)
        return built.split(*passed)

    def _build(self, inputs: Sequence[Any]) -> _Built:
        if (former := self._built) is not None:
            if not (changed := _changed(former, inputs)):  # Another thread was first.
                return former
            if self._has_changed:
                self._weights -= changed
            self._has_changed, self._built = True, None
        built_in = sorted(self._weights)
        passed = [place for place in range(len(inputs)) if place not in self._weights]
        graph = _with_weights(self._graph, {place: inputs[place].detach() for place in built_in})
        captured = capture(graph, (tuple(inputs[place] for place in passed), {}), gradients=False)
        found = divide(captured, self._settings.options)
        cut = Cut(found.parts, captured.digest, False, found.writes_inputs, is_fragment=True)
        target = target_for(self._settings.backend, frozen=True)  # One watch serves all the parts.
        watch = WeightWatch([inputs[place] for place in built_in], frozen=self._settings.frozen)
        built = self._built = _Built(
            SplitModule(captured, cut, target), built_in, passed, watch, found.writes_inputs
        )
        for place in built_in[:1]:  # Dynamo keeps a graph for as long as its code, which outlives a model.
            weakref.finalize(inputs[place], _release, weakref.ref(self), id(built))
        return built


def _changed(built: _Built, inputs: Sequence[Any]) -> set[int]:
    return {
        built.built_in[index] for index in built.watch.changed([inputs[place] for place in built.built_in])
    }


def _release(reference: "weakref.ref[_CompiledGraph]", built: int) -> None:
    if (graph := reference()) is not None and id(graph._built) == built:
        if graph._has_changed:  # A tensor that is replaced on every call is no weight.
            graph._weights.discard(min(graph._weights))
        graph._built, graph._has_changed = None, True


class _Recomputed(torch.autograd.Function):
    """Runs forward on the back end, and again in PyTorch if gradients turn out to be wanted.

    Most calls with gradients on never ask for them. Once one has, the graph stays in PyTorch.
    """

    @staticmethod
    def forward(ctx: Any, graph: _CompiledGraph, *inputs: Any) -> Any:
        ctx.graph, ctx.numbers = graph, [None if isinstance(each, Tensor) else [each] for each in inputs]
        ctx.save_for_backward(*(each for each in inputs if isinstance(each, Tensor)))
        ctx.set_materialize_grads(False)
        results = tuple(each.detach() if isinstance(each, Tensor) else each for each in graph.infer(inputs))
        pairs = zip(results, graph.differentiable, strict=True)
        ctx.mark_non_differentiable(
            *(each for each, wanted in pairs if isinstance(each, Tensor) and not wanted)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        ctx.graph.obstacle = "it is being trained"
        is_second_order, saved = torch.is_grad_enabled(), iter(ctx.saved_tensors)
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Aliases, so that an input which another was computed from gets only its own share.
            inputs = [number[0] if number else (t := next(saved)).view_as(t) for number in ctx.numbers]
            results = ctx.graph.eager(*inputs)
        pairs = [(r, g) for r, g in zip(results, gradients, strict=True) if g is not None and r.requires_grad]
        needed = ctx.needs_input_grad[1:]
        wanted = [each for each, is_needed in zip(inputs, needed, strict=True) if is_needed]
        found = iter(
            torch.autograd.grad(
                [result for result, _ in pairs],
                wanted,
                [gradient for _, gradient in pairs],
                create_graph=is_second_order,
                allow_unused=True,
            )
        )
        return None, *(next(found) if is_needed else None for is_needed in needed)


def _results(graph_module: fx.GraphModule) -> Sequence[Any]:
    results: Any = graph_module.graph.output_node().args[0]
    return list(results)


def _can_run_twice(graph: fx.GraphModule, effects: Effects) -> bool:
    """Whether a second run gives the same, changes nothing, and has results with memory of their own."""
    results = [node for node in _results(graph) if isinstance(node, fx.Node)]
    tensors = [node for node in results if isinstance(example_of(node), Tensor)]
    return (
        not any(
            effects.is_random(n) or (effects.is_external(n) and effects.writers(n)) for n in graph.graph.nodes
        )
        and not any(map(effects.is_external, tensors))
        and len(set(map(effects.group, tensors))) == len(tensors)
    )


def _name_modules(graph: fx.Graph) -> None:
    for node in graph.nodes:
        if stack := list(node.meta.get("nn_module_stack", {}).values()):
            paths = (_ITEM.sub(r".\1", _FRAME_VARIABLE.sub("", path)) for path, _ in stack)
            calls = tuple(ModuleCall(path.removeprefix("_modules").lstrip("."), 0) for path in paths if path)
            node.meta.update(origin=Origin(calls), module_class=stack[-1][1])


def _with_weights(graph_module: fx.GraphModule, weights: Mapping[int, Tensor]) -> fx.GraphModule:
    """Return a copy of a graph that holds these of its inputs as attributes."""
    copied = copy_of(graph_module)
    placeholders = copied.graph.find_nodes(op="placeholder")
    for node in placeholders:
        node.target = node.name
    copied.graph.set_codegen(fx.graph.CodeGen())
    first = placeholders[-1].next if placeholders else None
    for place, weight in weights.items():
        copied.register_buffer(f"weight_{place}", weight)
        with copied.graph.inserting_before(first):
            placeholders[place].replace_all_uses_with(copied.graph.get_attr(f"weight_{place}"))
        copied.graph.erase_node(placeholders[place])
    copied.graph.output_node().args = (tuple(_results(copied)),)
    copied.recompile()
    return copied
