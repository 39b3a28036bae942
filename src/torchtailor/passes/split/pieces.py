"""Splits a model that does not export whole: the largest submodules that do become its pieces."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.hooks import drop_hooks
from torchtailor._torch.symbolic import Symbolic
from torchtailor.errors import InputError, TraceError
from torchtailor.graph.captured import values_of
from torchtailor.graph.export import ExportError
from torchtailor.graph.state import model_tensors
from torchtailor.passes.calls import copy_call
from torchtailor.passes.split.capture import ModelGraph, capture, without_autocast
from torchtailor.passes.split.division import Division, Options, divide
from torchtailor.passes.split.example import to_json, without_values
from torchtailor.profiling.estimate import estimate
from torchtailor.profiling.real_run import restored
from torchtailor.profiling.step import Call
from torchtailor.records.split import LeftBehind, Part, Piece
from torchtailor.runtime.overrides import override_forward
from torchtailor.state.replicas import replicate
from torchtailor.state.structure import flatten

_MOST_KINDS = 4
Key = tuple[str, int]
"""A module's name, and the number of one kind of call to it."""


@dataclasses.dataclass
class Seen:
    """The calls of one module that differ only in their tensors' sizes and values."""

    example: Call | None
    """The first of them. `None` if it has tensors that no graph takes."""
    callees: dict[Key, None] = dataclasses.field(default_factory=dict)


def is_real(model: nn.Module, call: Call) -> bool:
    return not any(t.is_meta for t in (*model_tensors(model).values(), *flatten(call).tensors))


def module_calls(model: nn.Module, call: Call, with_values: Collection[Key] = ()) -> dict[Key, Seen]:
    """Run the model, on ghosts if it has no values, and note the calls of its modules."""
    seen: dict[Key, Seen] = {}
    kinds: dict[str, dict[Hashable, int]] = {}
    running: list[Key] = []

    # A closure, since a run rewinds every object that it can reach from the model.
    def noting(path: str) -> Callable[..., Any]:
        def wrapper(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            flat, own = flatten((args, kwargs)), kinds.setdefault(path, {})
            kind = flat.structure, tuple((tensor.dim(), tensor.dtype) for tensor in flat.tensors)
            if (key := (path, own.setdefault(kind, len(own)))) not in seen:
                is_regular = all(t.layout is torch.strided and not t.is_nested for t in flat.tensors)
                keep = (lambda call: copy_call(*call)) if key in with_values else without_values
                with unintercepted():
                    seen[key] = Seen(keep((args, kwargs)) if is_regular else None)
            if running:
                seen[running[-1]].callees[key] = None
            running.append(key)
            try:
                return forward(*args, **kwargs)
            finally:
                running.pop()

        return wrapper

    watched = replicate(model)
    for path, module in watched.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            override_forward(module, noting(path))
    if is_real(model, call):
        args, kwargs = copy_call(*call)
        with restored(model, watched), torch.no_grad(), without_autocast():
            watched(*args, **kwargs)
    else:
        estimate(watched, *call)
    return seen


def capture_piece(module: nn.Module, call: Call, *, gradients: bool) -> ModelGraph:
    """Capture a submodule's `forward`, without its own hooks, which still run around that."""
    unhooked = replicate(module)
    drop_hooks(unhooked)
    return capture(unhooked, call, gradients=gradients)


class Pieces(NamedTuple):
    pieces: tuple[Piece, ...]
    parts: tuple[Part, ...]
    left_behind: tuple[LeftBehind, ...]
    examples: list[Call]


def find_pieces(model: nn.Module, call: Call, options: Options, refusal: ExportError) -> Pieces:
    """Divide each piece. Raises `refusal`, why the whole model has no graph, if there is no piece either."""
    try:
        seen = module_calls(model, call)
    except Exception:
        raise refusal from refusal.__cause__
    in_python = [_in_python("", model, _cause(refusal))]
    graphs = dict(_largest_graphs(model, seen, options.backend is None, in_python))
    if not graphs:
        raise refusal
    if is_real(model, call):  # for the ops that need values, and for trying a back end on them
        again = module_calls(model, call, graphs)
        for key, captured in graphs.items():
            captured.call = (key in again and again[key].example) or captured.call
    divisions: dict[Key, Division] = {}
    options = dataclasses.replace(options, is_fragment=True)
    for key, captured in graphs.items():
        divisions[key] = divide(captured, options, key[0])
        options = _with_less_memory(options, divisions[key].parts)
    _require_known(model, list(divisions.values()))
    divisions = _within(options.limits.max_parts, divisions)
    pieces, parts = [], list[Part]()
    for (path, kind), found in divisions.items():
        own = [
            dataclasses.replace(part, name=f"_run_on_{'acc' if part.accelerated else 'cpu'}_{number}")
            for number, part in enumerate(found.parts, len(parts))
        ]
        captured, names = graphs[path, kind], tuple(part.name for part in own)
        pieces.append(Piece(path, kind, names, captured.digest, found.writes_inputs, to_json(captured.call)))
        parts += own
    left_behind = (*in_python, *(op for found in divisions.values() for op in found.left_behind))
    return Pieces(tuple(pieces), tuple(parts), left_behind, [without_values(g.call) for g in graphs.values()])


def _largest_graphs(
    model: nn.Module, seen: dict[Key, Seen], gradients: bool, in_python: list[LeftBehind]
) -> Iterator[tuple[Key, ModelGraph]]:
    """Go down from the model until a module exports. Those without weights are not worth a transfer."""
    pending, visited = list(seen["", 0].callees)[::-1], {("", 0)}
    while pending:
        if (key := pending.pop()) in visited or key[1] >= _MOST_KINDS:
            continue
        visited.add(key)
        module, example = model.get_submodule(key[0]), seen[key].example
        if model_tensors(module):
            try:
                if example is None:
                    raise ExportError("it takes a sparse or nested tensor")
                captured = capture_piece(module, example, gradients=gradients)
                if not (cause := _unfit(captured, bool(seen[key].callees))):
                    yield key, captured
                    continue
            except TraceError as error:
                cause = _cause(error)
            in_python.append(_in_python(key[0], module, cause))
        pending += list(seen[key].callees)[::-1]


def _unfit(captured: ModelGraph, has_callees: bool) -> str:
    """Say why a graph should not stand in for its module's code, if it should not."""
    assert captured.exported is not None
    if hooked := captured.exported.hooked:
        return f"a graph would not call the hooks of `{hooked[0]}`"
    if assigned := captured.exported.assigned:
        return f"it assigns `{assigned[0].name}`, which other code may read"
    sizes = (size for node in captured.nodes for value in values_of(node) for size in value.shape)
    if has_callees and any(isinstance(size, Symbolic) for size in sizes):
        return "the sizes of its tensors depend on their values"
    return ""


def _cause(error: TraceError) -> str:
    first, *others = str(error).splitlines()
    cause = first.split(": ", 1)[-1].removesuffix(".").partition(" (torch.where")[0]
    places = [line.strip().split(": ")[0].rpartition("/")[2] for line in others if line.startswith("  at ")]
    return f"{cause} ({places[0].removeprefix('at ')})" if places else cause


def _in_python(path: str, module: nn.Module, cause: str) -> LeftBehind:
    return LeftBehind("forward", type(module).__name__, path, f"its own code stays Python: {cause}")


def _require_known(model: nn.Module, divisions: Sequence[Division]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, error in divisions[0].unknown.items():
        if name not in modules and all(name in other.unknown for other in divisions):
            raise InputError(str(error))


def _with_less_memory(options: Options, parts: Sequence[Part]) -> Options:
    """Where weights stay on the accelerator, later pieces get what these parts leave."""
    limits = options.limits
    if not limits.weights_stay or limits.memory is None:
        return options
    memory = limits.memory - sum(part.weight_bytes for part in parts if part.accelerated)
    return dataclasses.replace(options, limits=dataclasses.replace(limits, memory=memory))


def _within(max_parts: int | None, divisions: dict[Key, Division]) -> dict[Key, Division]:
    """Hold all pieces together to `max_parts`, as each alone already is."""
    work = Counter(
        {
            (key, part.name): part.flops
            for key, found in divisions.items()
            for part in found.parts
            if part.accelerated
        }
    )
    dropped = work.keys() - dict(work.most_common(max_parts)).keys()
    reason = f"max_parts={max_parts} keeps parts with more work"

    def limited(key: Key, found: Division) -> Division:
        gone = [part for part in found.parts if (key, part.name) in dropped]
        parts = (dataclasses.replace(p, accelerated=False) if p in gone else p for p in found.parts)
        ops = (LeftBehind("", op, key[0], reason) for part in gone for op in Counter(part.ops).elements())
        return found._replace(parts=tuple(parts), left_behind=(*found.left_behind, *ops))

    return {key: limited(key, found) for key, found in divisions.items()}
