"""Finds the KV cache among a call's inputs and outputs, and cuts it by heads, so that no call gathers it."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from torch.fx import Node

from torchtailor.graph.calls import call_of
from torchtailor.passes.shard.capture import ShardGraph, name_of
from torchtailor.passes.shard.layout import Layout, Mesh, Shape, piece_size
from torchtailor.passes.shard.strategies import Kind, Strategy
from torchtailor.state.structure import ObjectAt, Structure, TensorAt, references_in

_DIMENSIONS = 4  # the batch, the heads and the positions in either order, and a head's width


class KvCache(NamedTuple):
    """Each mapping leads from a tensor of the cache to the dimension of its heads."""

    inputs: Mapping[Node, int] = {}
    outputs: Mapping[int, int] = {}
    """By place among the graph's outputs."""
    replaced: frozenset[Node] = frozenset()
    """The inputs that the cache no longer holds after the call, so that each can be freed once it is read."""


def find_cache(source: ShardGraph, call: Structure) -> KvCache:
    """Return the keys and values in transformers' caches, and those that the model itself appends to."""
    exported = source.exported
    first = len(exported.state) + len(exported.inputs)
    inputs = {exported.inputs[index]: 1 for index in held_in_caches(call)}
    outputs = {index - first: 1 for index in held_in_caches(exported.result) if index >= first}
    direct = {each.tensor for each in _arguments(call) if isinstance(each, TensorAt)}
    nested = {node for index, node in enumerate(exported.inputs) if index not in direct} - source.rigid
    for index, node in enumerate(source.outputs):
        past = source.operands[node][0] if name_of(node) == "aten.cat" else None
        # It is returned for the next call, and this one reads it too.
        joining = call_of(node) if past in nested and len(node.users) > 1 else None
        if past and joining and (along := joining["dim"] % joining.result.ndim) in (1, 2):
            inputs[past] = outputs[index] = 3 - along

    def is_usable(node: Node) -> bool:
        shape = source.shapes.get(node, ())
        return len(shape) == _DIMENSIONS and math.prod(shape) > 0 and node.meta["val"].is_floating_point()

    inputs = {node: heads for node, heads in inputs.items() if is_usable(node)}
    outputs = {index: heads for index, heads in outputs.items() if is_usable(source.outputs[index])}
    kept = {each.tensor for each in references_in(exported.result) if isinstance(each, TensorAt)}
    numbered = enumerate(exported.inputs, len(exported.state))
    return KvCache(inputs, outputs, frozenset(n for at, n in numbered if n in inputs and at not in kept))


def _arguments(call: Structure) -> list[object]:
    positional, named = call.root.items  # type: ignore[union-attr]
    return [*positional.items, *(pair.items[1] for pair in named.items)]


def held_in_caches(structure: Structure) -> list[int]:
    """Return the numbers of the tensors that lie inside a `Cache` of transformers."""
    caches = [ObjectAt(at) for at, record in enumerate(structure.records) if _is_cache(record.cls)]
    return sorted({each.tensor for each in references_in(structure, caches) if isinstance(each, TensorAt)})


def _is_cache(cls: type) -> bool:
    return any((c.__module__, c.__name__) == ("transformers.cache_utils", "Cache") for c in cls.__mro__)


def cache_dims(shape: Shape, heads: int, mesh: Mesh) -> tuple[int | None, ...]:
    """Return what each mesh dimension cuts: the heads while there are enough, and else the batch.

    It depends on nothing else, so each call finds the cache as the one before left it.
    """
    left, dims = {heads: shape[heads], 0: shape[0]}, list[int | None]()
    for ranks in reversed(mesh):
        # Unequal pieces serve for heads, unless they are cut again.
        is_enough = heads not in dims and (ranks - 1) * piece_size(shape[heads], ranks) < shape[heads]
        usable = (dim for dim, size in left.items() if size % ranks == 0 or (dim == heads and is_enough))
        dims.append(dim := next(usable, None) if ranks > 1 else None)
        if dim is not None:
            left[dim] = 1 if left[dim] % ranks else left[dim] // ranks
    return tuple(reversed(dims))


def written_in_pieces(
    source: ShardGraph, mesh: Mesh, past: Node, layout: Layout
) -> dict[Node, Strategy] | None:
    """Return strategies by which the writes to a static cache reach a rank's own piece, if there are any.

    Up to the last write, no alias may be converted to another layout, since that makes a copy.
    """
    effects = source.effects
    if not (writers := effects.writers(past)):
        return None  # It is rigid because an op addresses its storage.
    layouts, found = {past: layout}, {}
    for node in sorted({*effects.aliases(past), *writers} - {past}, key=source.position.__getitem__):
        if name_of(node).startswith("aten.as_strided") or node not in source.operands:
            return None
        if source.position[node] > source.position[writers[-1]]:
            continue
        base = source.operands[node][0]
        if base not in layouts or node not in source.shapes or {*effects.writes(node)} - {base}:
            return None
        kind = Kind(node, source, mesh, stays_replicated=False)
        plain = (
            strategy
            for strategy in kind.strategies(frozenset())
            if strategy.inputs[0] == layouts[base]
            and "partial" not in strategy.outputs[0]
            and not any(kind.factors[choice.factor].runner for choice in strategy.choices if choice)
        )
        if (strategy := next(plain, None)) is None:
            return None
        found[node], layouts[node] = strategy, strategy.outputs[0]
    return found
