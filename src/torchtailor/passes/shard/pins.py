"""Reading the user's mesh and pinned placements."""

import contextlib
import fnmatch
import math
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from torchtailor.errors import InputError
from torchtailor.passes.shard.layout import Mesh
from torchtailor.passes.shard.problem import Dims
from torchtailor.passes.shard.quantized import whole_tensors
from torchtailor.units import format_shape, suggestion

_PLACEMENT = re.compile(r"(?:r|replicate)(?:\(\))?|(?:s|shard)\(?(?:dim=)?(-?\d{1,3})\)?", re.ASCII)
_MOST_RANKS = 1 << 16


def meshes_of(mesh: Any, node_size: int, pins: Mapping[str, Dims]) -> list[Mesh]:
    """The meshes to try: the one given, or the likeliest shapes for a number of devices."""
    mesh = tuple(mesh.shape) if hasattr(mesh, "get_coordinate") else mesh  # a DeviceMesh
    sizes = sizes_of(mesh)
    found = [sizes] if isinstance(mesh, Sequence) else _shapes(sizes[0], node_size)
    for name, dims in pins.items():
        found = [shape for shape in found if len(shape) == len(dims)]
        if not found:
            raise InputError(
                f"The pin for {name!r} has {len(dims)} placement{'s' * (len(dims) != 1)}, which does not "
                f"suit the mesh {mesh}. Give one placement for each dimension of the mesh."
            )
    return found


def sizes_of(mesh: Any) -> Mesh:
    items = mesh if isinstance(mesh, Sequence) else [mesh]
    with contextlib.suppress(TypeError):
        sizes = tuple(map(operator.index, items))
        is_numeric = not any(isinstance(item, bool) for item in items)
        if is_numeric and len(sizes) in (1, 2) and min(sizes) >= 1 and math.prod(sizes) <= _MOST_RANKS:
            return sizes
    raise InputError(
        f"mesh must be a number of devices (up to {_MOST_RANKS:,}), or one or two sizes like (2, 4), "
        f"not {mesh!r:.80}."
    )


def _shapes(ranks: int, node_size: int) -> list[Mesh]:
    """A line, and the grids whose rows are the longest that stay within a node."""
    rows = [length for length in range(2, min(node_size, ranks - 1) + 1) if ranks % length == 0]
    # Within one node, a grid and its transpose are the same.
    rows = [length for length in rows if ranks > node_size or length * length >= ranks]
    return [(ranks,), *((ranks // length, length) for length in reversed(rows[-2:]))]


def pinned_dims(pin: Any, model: nn.Module) -> dict[str, Dims]:
    """Return the placements that the user's patterns give to weights.

    By each weight's first name. Of the patterns that match a weight, the most specific counts.
    """
    if pin is None:
        return {}
    if not isinstance(pin, Mapping) or not all(isinstance(pattern, str) for pattern in pin):
        raise InputError(f'pin must be a dict like {{"*.q_proj.weight": Shard(0)}}, not {pin!r:.80}.')
    whole = whole_tensors(model)
    parameters = {name: p for name, p in model.named_parameters(remove_duplicate=False) if id(p) not in whole}
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    patterns: dict[str, str] = {}
    for pattern in sorted(pin, key=lambda pattern: len(pattern) - pattern.count("*")):
        names = [name for name in parameters if name == pattern or fnmatch.fnmatchcase(name, pattern)]
        if not names:
            raise InputError(f"The pin {pattern!r} matches no parameter.{suggestion(pattern, parameters)}")
        patterns |= {first_names[id(parameters[name])]: pattern for name in names}
    return {
        name: _dims(pin[pattern], name, tuple(parameters[name].shape)) for name, pattern in patterns.items()
    }


def _dims(placements: Any, name: str, shape: tuple[int, ...]) -> Dims:
    dims = []
    for placement in placements if isinstance(placements, (tuple, list)) else [placements]:
        if not (match := _PLACEMENT.fullmatch(str(placement).strip().lower())):
            raise InputError(
                f"{name!r} can be pinned to Shard(dim) or Replicate(), not to {placement!r:.80}."
            )
        if match[1] and not -len(shape) <= int(match[1]) < len(shape):
            raise InputError(
                f"{name!r} has the shape {format_shape(shape)}, so it cannot be pinned to Shard({match[1]}). "
                "Narrow the pattern, or add one for this weight."
            )
        dims.append(int(match[1]) % len(shape) if match[1] else None)
    return tuple(dims)
