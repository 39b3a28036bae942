"""How large a bucket should be, and how much of the weights' traffic the solver should take as hidden."""

from typing import NamedTuple

from torch.fx import Node

from torchtailor.hardware.links import collective_seconds, share_taken
from torchtailor.passes.shard.layout import Layout
from torchtailor.passes.shard.problem import Problem
from torchtailor.passes.shard.routes import Route

_STREAMING_OVER_LATENCY = 10
_FEWEST_BUCKETS = 8
_AT_THE_ENDS = 0.05  # nothing computes beside the first gather and the last bucket


class Exposure(NamedTuple):
    """A guide for the solver. A dry run has the real overlap."""

    bucket_bytes: int = 0
    share: float = 1.0
    """Of the time of the weights' collectives, for which a rank waits."""


def exposure_of(problem: Problem, computing: float) -> Exposure:
    """`computing` is the least time that a rank computes in a step."""
    source, mesh = problem.source, problem.mesh
    weights = [weight for weight in source.weights if weight not in source.rigid and source.shapes[weight]]
    if not weights or problem.world == 1:
        return Exposure()
    most = sum(problem.nbytes(weight, problem.replicated) for weight in weights) // _FEWEST_BUCKETS
    bucket_bytes = max(min(_efficient_bytes(problem), most), 1)
    shared: Layout = tuple("shared" if ranks > 1 else "replicate" for ranks in mesh)
    traffic = 0.0
    for weight in weights:  # as under FSDP
        route = bucketed(problem, weight, problem.stored(weight, (0,) * len(mesh)), shared, bucket_bytes)
        traffic += route.forward * (1 + source.train) + route.backward * (weight in source.needs_grad)
    taken = max(share_taken(problem.step.device, link) for link in problem.setting.links)
    return Exposure(bucket_bytes, min(max(taken + _AT_THE_ENDS, 1 - computing / (traffic or 1)), 1.0))


def bucketed(problem: Problem, weight: Node, old: Layout, new: Layout, bucket_bytes: int) -> Route:
    """Return a weight's route, with its share of the time of a full bucket."""
    count = max(bucket_bytes // max(problem.nbytes(weight, new), 1), 1)
    route = problem.router.route(
        problem.source.shapes[weight], count * problem.source.itemsize(weight), old, new
    )
    return route._replace(forward=route.forward / count, backward=route.backward / count)


def _efficient_bytes(problem: Problem) -> int:
    """Return a size at which latency hardly counts, on any dimension of the mesh."""
    nbytes = 1 << 16
    for ranks, link in zip(problem.mesh, problem.setting.links, strict=True):
        least = _STREAMING_OVER_LATENCY * collective_seconds("all-gather", 0, ranks, link)
        while collective_seconds("all-gather", nbytes, ranks, link) < least:
            nbytes *= 2
    return nbytes
