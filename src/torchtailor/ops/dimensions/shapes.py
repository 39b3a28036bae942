"""Ops that rearrange or repeat elements."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torchtailor.ops.call import Call
from torchtailor.ops.dimensions.rule import DIMENSIONS, Dimensions, Label, Piece, aten, every, invoke

Products = list[tuple[Label, ...]]


def common_factors(
    source: Sequence[int], target: Sequence[int]
) -> tuple[Products, Products, dict[Label, int]]:
    """Both shapes as products of factors, which they share wherever their strides line up."""
    sizes: dict[Label, int] = {}
    labels: list[list[list[int]]] = [[[] for _ in shape] for shape in (source, target)]
    left = [[[dim, size] for dim, size in enumerate(shape) if size > 1] for shape in (source, target)]
    done = [1, 1]
    while left[0] or left[1]:
        shared = math.gcd(left[0][0][1], left[1][0][1]) if done[0] == done[1] else 1
        sides = (0, 1) if shared > 1 else (int(done[1] < done[0]),)
        label, size = len(sizes), shared if shared > 1 else left[sides[0]][0][1]
        sizes[label] = size
        for side in sides:
            labels[side][left[side][0][0]].append(label)
            done[side] *= size
            left[side][0][1] //= size
            if left[side][0][1] == 1:
                del left[side][0]
    return [tuple(dim) for dim in labels[0]], [tuple(dim) for dim in labels[1]], sizes


@DIMENSIONS.register(
    *aten("view.default reshape _unsafe_view flatten unflatten squeeze ravel view_as reshape_as")
)
def _reshape(call: Call) -> Dimensions:
    if not call.result.numel():
        return Dimensions()
    source, target, sizes = common_factors(call[0].shape, call.result.shape)
    shared = set().union(*source) & set().union(*target)
    # A piece may lack the strides for a view, and `squeeze` would drop a piece of length 1.
    runs = dict.fromkeys(shared, lambda part, piece: part[0].reshape(piece.shape))
    unread = (1,) if len(call.inputs) > 1 else ()
    return Dimensions({0: source}, [target], run=runs, sizes=sizes, unread=unread, whole=set(sizes) - shared)


@DIMENSIONS.register("aten.unsqueeze")
def _unsqueeze(call: Call) -> Dimensions:
    labels = every(call[0])
    labels.insert(call["dim"] % call.result.ndim, None)
    return Dimensions({0: every(call[0])}, [labels])


@DIMENSIONS.register(*aten("permute transpose t mT numpy_T swapaxes swapdims movedim moveaxis"))
def _permute(call: Call) -> Dimensions:
    # The op itself tells where each dimension goes, when all their sizes differ.
    probe = torch.empty((), device="meta").expand(list(range(call[0].ndim)))
    return Dimensions({0: every(call[0])}, [list(invoke(call, self=probe).shape)])


@DIMENSIONS.register(*aten("expand expand_as broadcast_to"))
def _expand(call: Call) -> Dimensions:
    def run(part: Call, piece: Piece) -> Any:
        return part[0].expand(piece.shape)

    labels, runs = every(call.result), dict.fromkeys(range(call.result.ndim), run)
    return Dimensions({0: labels}, [labels], run=runs, unread=(1,) if len(call.inputs) > 1 else ())


@DIMENSIONS.register("aten.broadcast_tensors")
def _broadcast(call: Call) -> Dimensions:
    labels = every(call.outputs[0])
    return Dimensions({0: [labels] * len(call[0])}, [labels] * len(call[0]))


@DIMENSIONS.register("aten.repeat")
def _repeat(call: Call) -> Dimensions:
    counts = {f"copies {dim}": count for dim, count in enumerate(call["repeats"])}

    def fewer(dim: int) -> Any:
        return lambda part, piece: part[0].repeat(
            [piece.length if other == dim else count for other, count in enumerate(part["repeats"])]
        )

    output = [(copies, dim) for dim, copies in enumerate(counts)]
    runs = {copies: fewer(dim) for dim, copies in enumerate(counts)}
    return Dimensions({0: every(call.result)}, [output], run=runs, sizes=counts)


@DIMENSIONS.register("aten.repeat_interleave.self_int")
def _repeat_interleave(call: Call) -> Dimensions:
    if call["dim"] is None or not call[0].ndim:
        return Dimensions()
    dim = call["dim"] % call[0].ndim
    output = [(dim, "copies") if other == dim else other for other in range(call[0].ndim)]
    runs: dict[Label, Any] = {
        dim: lambda part, piece: invoke(part, output_size=None),
        "copies": lambda part, piece: invoke(part, repeats=piece.length, output_size=None),
    }
    return Dimensions({0: every(call[0])}, [output], run=runs, sizes={"copies": call["repeats"]})
