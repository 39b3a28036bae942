"""Turning an accelerator part into its compiled form."""

import copy
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.node import map_aggregate

from torchtailor._torch.splitting import copy_of, inductor, share_tables, weights_of
from torchtailor.errors import InputError, PlanError
from torchtailor.graph.effects import Effects
from torchtailor.graph.state import model_tensors
from torchtailor.passes.split import onnx_runtime
from torchtailor.passes.split.example import dtype_named
from torchtailor.passes.split.weights import WeightWatch
from torchtailor.records.split import Part
from torchtailor.runtime import threads
from torchtailor.runtime.cache import Cache
from torchtailor.state.rng import rng_kept
from torchtailor.units import suggestion

Compiler = Callable[[GraphModule, list[Tensor]], Callable[..., Any]]
Backend = str | torch.device | Compiler | None

CALLABLE = "callable"
_COMPILERS: dict[str, Compiler] = {onnx_runtime.NAME: onnx_runtime.OnnxPart, "inductor": inductor}
_MOST_SHAPES_KEPT = 8


def backend_name(backend: Backend) -> str | None:
    """Checks the back end, and gives the name under which a plan keeps it."""
    if backend is None or callable(backend):
        return None if backend is None else CALLABLE
    if isinstance(backend, str) and backend in _COMPILERS:
        return backend
    try:
        if isinstance(backend, (str, torch.device)) and torch.device(backend).type != "meta":
            return str(backend)
    except RuntimeError:
        pass
    raise InputError(
        f"Unknown backend {backend!r}.{suggestion(str(backend), [*_COMPILERS, 'cuda'])} Give 'onnxruntime', "
        "'inductor', a torch device such as 'cuda', or a function (graph_module, example_inputs) -> callable."
    )


def is_device(name: str | None) -> bool:
    return name not in (None, CALLABLE, *_COMPILERS)


class Target(NamedTuple):
    """A back end, ready to compile."""

    name: str
    compiler: Compiler
    frozen: bool
    """Whether weights change only in ways that their version counters show."""


def target_for(backend: Backend, *, frozen: bool = False) -> Target | None:
    if (name := backend_name(backend)) is None:
        return None
    if callable(backend):
        return Target(name, backend, frozen)
    if name == onnx_runtime.NAME:
        onnx_runtime.require_installed()
    compiler = _OnDevice(torch.device(name)) if is_device(name) else _COMPILERS[name]
    return Target(name, compiler, frozen or name == "inductor")  # Inductor reads the weights themselves.


class _Compiled(NamedTuple):
    key: Hashable
    weights: WeightWatch
    run: Callable[..., Any]


class CompiledPart(nn.Module):
    """Compiles at once for the planned inputs, and again for any others or after its weights change."""

    graph_module: GraphModule

    def __init__(self, graph_module: GraphModule, part: Part, target: Target, home: torch.device) -> None:
        super().__init__()
        vars(self)["graph_module"] = (
            graph_module  # Not a child, so that no back end changes the weights' names.
        )
        share_tables(graph_module, self)
        self._part, self._target = part, target
        self._compiled = Cache[_Compiled](_MOST_SHAPES_KEPT)  # A copy starts empty, and compiles again.
        examples = [torch.zeros(t.shape, dtype=dtype_named(t.dtype), device=home) for t in part.inputs]
        self._compiled_for(
            [with_order(example, t.strides) for example, t in zip(examples, part.inputs, strict=True)]
        )

    def extra_repr(self) -> str:
        return f"{sum(self._part.ops.values())} ops"

    def forward(self, *given: Tensor) -> tuple[Tensor, ...]:
        part = self._part
        for tensor, planned in zip(given, part.inputs, strict=True):
            if not isinstance(tensor, Tensor):
                raise PlanError(
                    f"{part.name} was planned for a tensor as {planned.node}, not {type(tensor).__name__}. "
                    "Make a plan for this call."
                )
        inputs = [
            with_order(tensor, planned.strides) for tensor, planned in zip(given, part.inputs, strict=True)
        ]
        for tensor, laid_out, planned in zip(given, inputs, part.inputs, strict=True):
            # Strides decide whether a `reshape` shares memory, and so what a write reaches.
            if laid_out is not tensor and planned.node in part.written:
                raise PlanError(
                    f"{part.name} writes to {planned.node}, which has other strides than it was planned for. "
                    "Make a plan for this call."
                )
        compiled = self._compiled_for(inputs)
        try:
            results = compiled.run(*inputs)
        except Exception as error:
            raise failure(self._part, "run", error) from error
        if part.stateful:
            self._compiled.add(compiled._replace(weights=self._watch()), instead_of=compiled)
        results = (results,) if isinstance(results, Tensor) else tuple(results or ())
        if len(results) != len(part.outputs) + len(part.written):
            wanted = len(part.outputs) + len(part.written)
            raise PlanError(f"The back end's {part.name} returned {len(results)} tensors, and not {wanted}.")
        # A back end may choose its own layouts, but a later `view` relies on the original's.
        outputs = [
            with_order(tensor, planned.strides)
            for tensor, planned in zip(results, part.outputs, strict=False)
        ]
        return (*outputs, *results[len(outputs) :])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        share_tables(self.graph_module, self)

    def _watch(self) -> WeightWatch:
        return WeightWatch(weights_of(self), frozen=self._target.frozen)

    def _compiled_for(self, inputs: list[Tensor]) -> _Compiled:
        compiler = self._target.compiler
        is_general = isinstance(compiler, _OnDevice) or compiler is onnx_runtime.OnnxPart
        key = () if is_general else tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        found, weights = self._compiled.find(lambda entry: entry.key == key), weights_of(self)
        if found and not found.weights.changed(weights):  # The back end may hold copies.
            return found
        try:
            with threads.alone(), torch.no_grad(), rng_kept():
                compiled = compiler(copy_of(self.graph_module), [tensor.clone() for tensor in inputs])
            if not callable(compiled):
                raise TypeError(f"the back end returned {type(compiled).__name__}, which cannot be called")
        except Exception as error:
            raise failure(self._part, "compile", error) from error
        return self._compiled.add(_Compiled(key, self._watch(), compiled), instead_of=found)


def failure(part: Part, verb: str, error: Exception) -> PlanError:
    cause = error
    while cause.__cause__ is not None and isinstance(cause.__cause__, Exception):
        cause = cause.__cause__
    detail = next(iter(str(cause).strip().splitlines()), "")
    return PlanError(
        f"{part.name} ({', '.join(part.ops)}) failed to {verb}: {type(cause).__name__}: {detail}"
        + "\nLeave the op at fault on the CPU with exclude=." * part.accelerated
    )


def memory_order(shape: Sequence[int], strides: Sequence[int]) -> list[int]:
    """List the dimensions from the outermost in memory. Those whose strides say nothing keep their places."""
    order = list(range(len(shape)))
    moving = [dim for dim in order if strides[dim] and shape[dim] > 1]
    for place, dim in zip(moving, sorted(moving, key=lambda dim: -strides[dim]), strict=True):
        order[place] = dim
    return order


def with_order(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """Return `tensor`, copied only if it is not dense with its dimensions in the order of `strides`."""
    if tensor.dim() != len(strides):
        return tensor
    order = memory_order(tensor.shape, strides)
    permuted = tensor.permute(order)
    if permuted.is_contiguous():
        return tensor
    return permuted.contiguous().permute([order.index(dim) for dim in range(len(order))])


class _OnDevice:
    """Moves each weight once, however many parts use it."""

    def __init__(self, device: torch.device) -> None:
        try:
            torch.empty(0, device=device)
        except Exception as error:
            detail = next(iter(str(error).strip().splitlines()), "")
            raise PlanError(
                f"This machine cannot use the device '{device}': {detail}\n"
                "Apply the plan where there is one, or pass another backend=."
            ) from error
        self._device = device
        self._moved: dict[int, tuple[Tensor, WeightWatch, Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"_device": self._device, "_moved": {}}

    def __call__(self, graph_module: GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
        weights = model_tensors(graph_module).values()
        home = next((tensor.device for tensor in (*inputs, *weights)), torch.device("cpu"))
        moved = copy.deepcopy(graph_module, {id(weight): self._move(weight) for weight in weights})
        for module in moved.modules():
            if isinstance(module, GraphModule):
                retarget(module, home, self._device)
            elif isinstance(module, nn.RNNBase):
                module.flatten_parameters()
        return functools.partial(self._run, moved, home)

    def _move(self, weight: Tensor) -> Tensor:
        if id(weight) not in self._moved or self._moved[id(weight)][1].changed([weight]):
            moved = weight.detach().to(self._device, copy=True)
            is_parameter = isinstance(weight, nn.Parameter)
            self._moved[id(weight)] = (
                weight,
                WeightWatch([weight], frozen=False),
                nn.Parameter(moved, requires_grad=False) if is_parameter else moved,
            )
        return self._moved[id(weight)][2]

    def _run(self, module: GraphModule, home: torch.device, *inputs: Tensor) -> list[Tensor]:
        copies = [tensor.to(self._device, copy=True) for tensor in inputs]
        with self._device:  # For factories that name no device.
            results = module(*copies)
        return [tensor.to(home, copy=True) for tensor in results]


def retarget(graph_module: GraphModule, home: torch.device, device: torch.device) -> None:
    """Make the ops that name the model's device name another."""

    def swap(value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == home.type:
            return device
        return device.type if isinstance(value, str) and value == home.type else value

    effects = Effects(graph_module)
    for node in graph_module.graph.nodes:
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), swap)
        if node.target is torch.ops.aten.view.default and not effects.is_written(node):
            # Another device's kernels lay their results out differently, so a view may need a copy there.
            node.target = torch.ops.aten.reshape.default
        if node.op == "call_method" and node.target == home.type:  # `x.cpu()`
            node.target, node.args = "to", (node.args[0], device)
    graph_module.recompile()
