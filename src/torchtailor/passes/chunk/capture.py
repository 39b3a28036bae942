"""The graph of one call of a module. Modules that are alike share it, so that a stack is exported once."""

import contextvars
import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule

from torchtailor._torch.hooks import drop_hooks, is_hooked
from torchtailor.graph.borrowing import stop_borrowing
from torchtailor.graph.captured import CapturedGraph
from torchtailor.graph.export import Exported, ExportError, export
from torchtailor.graph.open_sizes import bound_sizes
from torchtailor.graph.outline import Outline
from torchtailor.graph.quantized import (
    ResultDtypes,
    handle_places,
    is_layer_call,
    rowwise_layers,
    stub_for,
    with_handles,
)
from torchtailor.graph.state import model_tensors
from torchtailor.passes.chunk.channels import forbid, is_inside, require_no_channel
from torchtailor.passes.chunk.module_calls import TracedCall, output_shapes
from torchtailor.passes.chunk.opaque import ChildCall, Stubs, calling_into, constants_in, marker, run_child
from torchtailor.passes.loss_only import loss_only
from torchtailor.runtime.forward_overrides import bare
from torchtailor.runtime.guards import Modes
from torchtailor.runtime.overrides import override_forward
from torchtailor.state.closure_vars import closure_vars
from torchtailor.state.guards import Describer, describe
from torchtailor.state.quantized import packed_in
from torchtailor.state.rng import rng_kept
from torchtailor.state.structure import Flat, build

Result = TypeVar("Result")
_LENDERS = "sizes of results"
_ASKS_FOR_INFERENCE_MODE = ("is_inference_mode_enabled", "is_inference")


class GraphKey(NamedTuple):
    """Two calls with equal requests run the same ops."""

    arguments: Outline
    modes: Modes
    device: torch.device
    flags: bytes
    opaque: tuple[str, ...]
    loss_only: bool
    code: Hashable
    layers: tuple[str, ...] = ()
    """The quantised linear layers that the graph calls as ops, and that its loops may therefore cut."""

    @property
    def needs_survey(self) -> bool:
        return bool(self.opaque or self.layers)

    @classmethod
    def of(
        cls,
        module: nn.Module,
        call: tuple[Outline, Modes, torch.device, bytes],
        opaque: Sequence[str],
        loss_only: bool,
        forward: Callable[..., Any] | None = None,
    ) -> "GraphKey":
        """Submodules with hooks are opaque too, since a graph would drop what hooks do on the side.

        So are quantised ones, unless they work row by row.
        """
        inner = list(module.named_modules())[1:]
        hidden = {*opaque, *(path for path, each in inner if is_hooked(each))}
        layers = rowwise_layers(module, hidden)
        others = (path for path, each in inner if path not in layers and packed_in(each))
        hidden |= {path for path in others if not is_inside(path, hidden)}
        code = describe(module, constants_in(call[0].structure), forward)
        return cls(*call, tuple(sorted(hidden)), loss_only, code, layers)


class ModuleGraph(CapturedGraph):
    """The graph of one call of a module, with the calls of submodules that it makes and does not contain."""

    exported: Exported

    def __init__(
        self, graph: GraphModule | Graph, exported: Exported, key: GraphKey, calls: Sequence[ChildCall]
    ) -> None:
        super().__init__(graph, exported)
        self.key, self.calls = key, tuple(calls)
        self.result_dtypes: ResultDtypes = {}
        self._handles = handle_places(exported)
        # Saved plans hold the digest of the graph as it was exported. Effects are cached while the calls are
        # still markers, which the analysis takes for pure ops.
        operator.attrgetter("digest")(self)
        bound_sizes(self.fx)
        stop_borrowing(self.fx, key.device)
        operator.attrgetter("effects")(self)
        self.barriers.update(self.fx.find_nodes(op="call_function", target=marker()))
        _call_children(self.fx)

    @property
    def is_exported(self) -> bool:
        """Whether the graph comes from an export of this very call, and not from a template."""
        return self.root is self.exported.graph_module

    def run(
        self, program: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any, early: list[Flat]
    ) -> Any:
        def handled(*tensors: Tensor) -> Any:
            return program(*with_handles(tensors, self._handles, module.get_submodule))

        with calling_into(module, self.calls, early):
            return self.exported.run(module, args, kwargs, graph=handled if self._handles else program)

    def bind(self, module: nn.Module, args: Any, kwargs: Any) -> list[Tensor]:
        """Return the graph's arguments for this call."""
        return with_handles(self.exported.bind(module, args, kwargs), self._handles, module.get_submodule)


_IN_USE: "weakref.WeakSet[ModuleGraph]" = weakref.WeakSet()


def known(key: GraphKey) -> ModuleGraph | None:
    return next((captured for captured in list(_IN_USE) if captured.key == key), None)


def capture(module: nn.Module, key: GraphKey, traced: TracedCall | None) -> ModuleGraph:
    """`traced` is needed if the key `needs_survey`. Raises `ExportError`."""
    if found := known(key):
        return found
    work = functools.partial(_capture, key=key, traced=traced if key.needs_survey else None)
    return shared(_in_a_new_thread(work, bare(module), key))


def shared(captured: ModuleGraph) -> ModuleGraph:
    """Offer it to the modules that are alike, for as long as one of them uses it."""
    _IN_USE.add(captured)
    return captured


def export_dynamically(module: nn.Module, example: ModuleGraph) -> tuple[Exported, list[ChildCall]]:
    """Export the example's call with symbolic sizes. Further inputs lend theirs to submodules' results."""
    key = example.key
    stubs = Stubs([(call.path, call.result) for call in example.calls], key.device)
    specs = (spec._replace(requires_grad=False) for call in example.calls for spec in call.result.specs)

    def lending(_: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        stubs.lenders = kwargs.pop(_LENDERS)
        return forward(*args, **kwargs)

    def work(copy: nn.Module) -> Exported:
        _prepare(copy, key, stubs, example.result_dtypes)
        override_forward(copy, lending)
        return _export(copy, key, {_LENDERS: tuple(spec.make("meta") for spec in specs)})

    return _in_a_new_thread(work, bare(module), key), stubs.calls


def _in_a_new_thread(work: Callable[[nn.Module], Result], module: nn.Module, key: GraphKey) -> Result:
    """Work without the caller's modes, hooks on saved tensors, profilers and traces.

    The thread does get the caller's context variables, and the thread-locals that `module` reads.
    """
    (describer := Describer(module)).model(constants_in(key.arguments.structure))
    found = describer.thread_locals
    settings = [(local, dict(vars(local))) for local in found]

    def with_settings() -> Result:
        for local, values in settings:
            vars(local).update(values)
        return work(module)

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, with_settings).result()


def opaque_calls(traced: TracedCall, opaque: Sequence[str]) -> Iterator[tuple[str, TracedCall]]:
    """The outermost calls of those submodules, in order."""
    paths = {id(module): path for path, module in traced.module.named_modules()}
    pending = traced.children[::-1]
    while pending:
        call = pending.pop()
        if (path := paths.get(id(call.module))) in opaque:
            yield path, call  # type: ignore[misc]
        else:
            pending += call.children[::-1]


def result_dtypes(traced: TracedCall, layers: Sequence[str]) -> ResultDtypes:
    """Return what each of these layers gave in the survey, if it took one tensor and made one."""
    return {
        (path, call.arguments.specs[0].dtype): call.result.specs[0].dtype
        for path, call in opaque_calls(traced, layers)
        if call.arguments and call.result and len(call.arguments.specs) == len(call.result.specs) == 1
    }


def _result(call: TracedCall) -> Outline:
    if call.result is None:
        raise ExportError(f"{call.path!r} takes or returns sparse, nested or quantised tensors")
    return call.result


def _capture(copy: nn.Module, key: GraphKey, traced: TracedCall | None) -> ModuleGraph:
    calls = list(opaque_calls(traced, key.opaque)) if traced else []
    inputs = [len(call.arguments.specs) if call.arguments else 0 for _, call in calls]
    stubs = Stubs([(path, _result(call)) for path, call in calls], key.device, inputs)
    dtypes = result_dtypes(traced, key.layers) if traced else {}
    _require_one_way(copy, key.opaque + key.layers)
    special = {
        s for s, tensor in model_tensors(copy).items() if _is_subclass(tensor) or s.module in key.layers
    }
    _prepare(copy, key, stubs, dtypes)
    changed = _close_channels(copy, key.opaque + key.layers, traced) if traced else []
    exported = _export(copy, key)
    users = (user for node in exported.constants for user in node.users)
    if exported.read or any("lift_fresh" not in str(user.target) for user in users):
        raise ExportError("it reads a tensor that is neither its own nor an argument")
    for node, slot in exported.state.items():
        if slot in special and not all(map(is_layer_call, node.users)):
            cause = f"it computes with `{slot.name}` itself, which is quantised or of a subclass"
            raise ExportError(cause, slot.module)
    require_no_channel(exported, key.opaque, changed)
    graph_module = exported.graph_module
    captured = ModuleGraph(graph_module, exported, key, stubs.calls)
    captured.result_dtypes = dtypes
    for each in graph_module.modules():
        if each is not graph_module and isinstance(each, GraphModule):
            _call_children(each.graph)
            each.recompile()
    return captured


def _export(copy: nn.Module, key: GraphKey, lenders: dict[str, Any] | None = None) -> Exported:
    (args, keywords), _ = build(key.arguments.structure, [s.make("meta") for s in key.arguments.specs])
    options: Any = {"autocast": key.modes.autocast, "device": key.device, "root_hooks": False}
    with rng_kept() as rng, torch.set_grad_enabled(key.modes.train):
        exported = export(copy, args, dict(keywords) | (lenders or {}), dynamic=bool(lenders), **options)
        if rng.has_moved():
            raise ExportError(
                "it draws from Python's or NumPy's generator, and a graph would keep one outcome"
            )
    return exported


def _require_one_way(module: nn.Module, opaque: Sequence[str]) -> None:
    """One graph serves `no_grad` and inference mode, so its code must not tell them apart."""
    for path, each in module.named_modules():
        owners: list[Any] = [type(each), *(v for v in vars(each).values() if isinstance(v, FunctionType))]
        names = {name for owner in owners for name in closure_vars(owner).names}
        if not names.isdisjoint(_ASKS_FOR_INFERENCE_MODE) and not is_inside(path, opaque):
            raise ExportError("it asks whether inference mode is on, and a graph would keep one answer", path)


def _prepare(copy: nn.Module, key: GraphKey, stubs: Stubs, dtypes: ResultDtypes) -> None:
    """Set a weightless copy's flags as they were in the call, and replace its opaque submodules by stubs."""
    for module, flag in zip(copy.modules(), key.flags, strict=True):
        module.training = bool(flag)
    for path in key.layers:
        layer = copy.get_submodule(path)
        vars(layer)["forward"] = stub_for(layer, path, dtypes)
    weightless: dict[int, Tensor] = {}
    for slot, tensor in model_tensors(copy).items():
        blank = _on_meta(tensor, is_hidden=is_inside(slot.module, key.opaque + key.layers))
        slot.table(copy)[slot.attribute] = weightless.setdefault(id(tensor), blank)
    for path in key.opaque:
        child = copy.get_submodule(path)
        drop_hooks(child)
        vars(child)["forward"] = functools.partial(stubs.call, path)
    if key.loss_only:
        override_forward(copy, loss_only)
    stubs.activate()


def _close_channels(copy: nn.Module, opaque: Sequence[str], traced: TracedCall) -> list[tuple[str, str]]:
    """Returns the attributes that change and that the graph must therefore assign itself."""
    paths, changed = {id(module): path for path, module in traced.module.named_modules()}, []
    for module, attribute, in_place in traced.changes:
        if (path := paths.get(id(module))) is not None and (in_place or is_inside(path, opaque)):
            forbid(copy.get_submodule(path), path, attribute)
        elif path is not None:
            changed.append((path, attribute))

    def checked(_: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        if output_shapes(output) != traced.output_shapes:
            raise ExportError("its output depends on what its submodules do on the side")
        return output

    override_forward(copy, checked)
    return changed


def _is_subclass(tensor: Tensor) -> bool:
    return type(tensor) not in (Tensor, nn.Parameter)


def _on_meta(tensor: Tensor, *, is_hidden: bool) -> Tensor:
    """Return a plain tensor like this one. That of an opaque submodule may be of any class."""
    if (_is_subclass(tensor) and not is_hidden) or tensor.layout is not torch.strided or tensor.is_quantized:
        raise ExportError(
            f"it holds a sparse or quantised tensor, or one of a subclass ({type(tensor).__name__})"
        )
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return (
        nn.Parameter(blank, tensor.requires_grad)
        if isinstance(tensor, nn.Parameter)
        else blank.requires_grad_(tensor.requires_grad)
    )


def _call_children(graph: Graph) -> None:
    for node in [node for node in graph.nodes if node.target is marker()]:
        node.target = run_child
