"""Traces the very program that a rank runs, on ghosts and without a process group."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from torchtailor._torch import checks
from torchtailor._torch.distributed import imagined_mesh
from torchtailor._torch.sharding import hollow_out
from torchtailor.errors import PlanError
from torchtailor.graph.costs.program import recorder
from torchtailor.graph.quantized import with_handles
from torchtailor.hardware.links import Network, python_seconds
from torchtailor.passes.budget import required_bytes
from torchtailor.passes.shard.agreement import dry_run_agreement
from torchtailor.passes.shard.capture import PRODUCTS, name_of
from torchtailor.passes.shard.collectives import GhostCollectives
from torchtailor.passes.shard.copies import weightless
from torchtailor.passes.shard.layout import Layout, Rank, Shape, Shard, all_ranks, is_even, local_shape
from torchtailor.passes.shard.lowering import build_program
from torchtailor.passes.shard.problem import Assignment, Problem
from torchtailor.passes.shard.program import RegionModule
from torchtailor.passes.shard.quantized import quantized_layers
from torchtailor.passes.transform import Candidate, Stack
from torchtailor.profiling.isolation import isolated
from torchtailor.profiling.summary import Trace, summarise
from torchtailor.records.profile import Phases
from torchtailor.records.shard import Collective, Link
from torchtailor.report.profile import Profile
from torchtailor.runtime.overrides import override_forward
from torchtailor.trace.world import World

_MOST_TRACED_ALONG_A_DIMENSION = 4
_DEPEND_ON_POSITION = PRODUCTS | {"aten.scaled_dot_product_attention"}


@dataclass(frozen=True)
class DryRun:
    rank: Rank
    """The one that needs most."""
    trace: Trace
    needed: int
    profile: Profile
    """With the time of the slowest rank."""
    collectives: tuple[Collective, ...]
    peaks: tuple[int, ...]

    @property
    def seconds(self) -> float:
        return self.profile.seconds.total if self.profile.seconds else 0.0


def dry_run_of(problem: Problem, assignment: Assignment) -> DryRun:
    samples = [_coordinates_to_trace(problem, assignment, mesh_dim) for mesh_dim in range(len(problem.mesh))]
    runs = {at: _trace(problem, assignment, Rank(problem.mesh, at)) for at in itertools.product(*samples)}
    orders = {tuple((c.kind, c.mesh_dim, c.subject) for c in sent) for _, sent in runs.values()}
    if len(orders) > 1:
        raise PlanError("The ranks would not run the same collectives. Choose sizes that the mesh divides.")
    profiles = {at: summarise(trace) for at, (trace, _) in runs.items()}
    needs = {at: required_bytes(trace) for at, (trace, _) in runs.items()}
    neediest = max(needs, key=needs.__getitem__)
    fullest = max(runs, key=lambda at: profiles[at].memory.peak)
    slowest = max(profiles.values(), key=lambda profile: profile.seconds.total if profile.seconds else 0.0)
    peaks = []
    for rank in all_ranks(problem.mesh):
        alike = (
            [at] if at in traced else traced for at, traced in zip(rank.coordinates, samples, strict=True)
        )
        peaks.append(max(profiles[at].memory.peak for at in itertools.product(*alike)))
    profile = _with_seconds(profiles[fullest], {name: cost.seconds for name, cost in slowest.modules.items()})
    return DryRun(
        Rank(problem.mesh, neediest),
        runs[neediest][0],
        needs[neediest],
        profile,
        next(iter(runs.values()))[1],
        tuple(peaks),
    )


def _coordinates_to_trace(problem: Problem, assignment: Assignment, mesh_dim: int) -> list[int]:
    """Return the ranks along a mesh dimension that need a trace of their own.

    One serves if all do the same. Else the first has the largest pieces and the last the most keys.
    """
    ranks = problem.mesh[mesh_dim]
    shards = ((layout[mesh_dim], shape) for layout, shape in _layouts(problem, assignment))
    is_uneven = any(isinstance(shard, Shard) and not is_even(shard, shape, ranks) for shard, shape in shards)
    is_positional = any(
        (choice := strategy.choices[mesh_dim]) and problem.kinds[node].factors[choice.factor].runner
        for node, strategy in assignment.strategies.items()
        if name_of(node) in _DEPEND_ON_POSITION
    )
    if not (is_uneven or is_positional):
        return [0]
    return list(range(ranks)) if ranks <= _MOST_TRACED_ALONG_A_DIMENSION else [0, ranks - 1]


def _layouts(problem: Problem, assignment: Assignment) -> Iterator[tuple[Layout, Shape]]:
    shapes = problem.source.shapes
    yield from ((problem.layout_of(value, assignment), shape) for value, shape in shapes.items())
    for node, strategy in assignment.strategies.items():
        used = zip(problem.source.operands[node], strategy.inputs, strict=True)
        yield from ((layout, shapes[value]) for value, layout in used if layout and value in shapes)


class RankStep:
    """One rank's step, on a replica that has its pieces of the weights and runs its program."""

    def __init__(
        self, problem: Problem, assignment: Assignment, rank: Rank, used: Collection[str] | None = None
    ) -> None:
        """`used` names the regions that it needs modules for. By default it has all."""
        source, step = problem.source, problem.step_on(rank)
        self._sizes, links = {str(dim): size for dim, size in enumerate(problem.mesh)}, problem.setting.links
        with self.among_ranks() as mesh:
            groups = mesh.get_all_groups()
            members = [tuple(dist.get_process_group_ranks(group)) for group in groups]
        names = [group.group_name for group in groups]
        self._comm = comm = GhostCollectives(rank, names, links, on_cpu=step.device.backend == "cpu")
        shapes = {
            source.weights[node]: local_shape(layout, source.shapes[node], rank)
            for node, layout in assignment.weights.items()
        }
        model = weightless(step.model, shapes)
        program = build_program(problem, assignment, comm, with_regions=used is None or bool(used))
        layers = {
            path: copy.copy(layer) for path, layer in quantized_layers(model).items()
        }  # on the same tensors
        for module in list(model.modules())[1:]:
            hollow_out(module)
        self.regions = [name for name in program.regions if used is None or name in used]
        for name in self.regions:
            parent, _, key = name.rpartition(".")
            model.get_submodule(parent).add_module(key, RegionModule(program.regions[name].code))

        def forward(module: nn.Module, _: Any, args: Any, kwargs: Any) -> Any:
            comm.sent.clear()
            recorder().spend_in_python(
                len(shapes) * python_seconds(step.device, "free-form", train=step.train)
            )
            dry_run_agreement(comm)
            code = program.traced(module, recorder().attribution)

            def run(*tensors: Tensor) -> Any:
                return code(0, *with_handles(tensors, source.handles, layers.__getitem__))

            return source.exported.run(module, args, kwargs, run, problem.capture.cache.replaced)

        override_forward(model, forward)
        network = _MeshLinks(links[0], links[0], by_group=tuple(zip(members, links, strict=True)))
        self.step = dataclasses.replace(step, model=model, world=World(network))

    @contextlib.contextmanager
    def among_ranks(self) -> Iterator[DeviceMesh]:
        """Make the process groups that a trace of `step` needs. They reach nobody."""
        checks.data_parallel()
        with isolated(), imagined_mesh(self._sizes) as mesh:
            yield mesh

    def sent(self) -> tuple[Collective, ...]:
        """Return the collectives of the step that was traced last."""
        return tuple(self._comm.sent) * self.step.accumulate


@dataclass(frozen=True)
class _MeshLinks(Network):
    """The links that a plan holds: one for each dimension of its mesh."""

    by_group: tuple[tuple[tuple[int, ...], Link], ...] = ()

    def among(self, ranks: Sequence[int]) -> Link:
        return dict(self.by_group)[tuple(ranks)]


def _trace(problem: Problem, assignment: Assignment, rank: Rank) -> tuple[Trace, tuple[Collective, ...]]:
    stack = Stack(problem.step.device, assignment.transforms)
    own = RankStep(problem, assignment, rank, stack.wrappers)
    with own.among_ranks():
        return Candidate.under(own.step, stack).trace, own.sent()


def _with_seconds(profile: Profile, seconds: Mapping[str, Phases[float] | None]) -> Profile:
    """Return the profile with these seconds for each module."""
    modules = {
        name: dataclasses.replace(cost, seconds=seconds.get(name)) for name, cost in profile.modules.items()
    }
    return dataclasses.replace(profile, seconds=modules[""].seconds, modules=modules)
