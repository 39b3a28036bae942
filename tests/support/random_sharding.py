"""Runs programs with cuts and placements drawn at random. Any such draw must give the model's results."""

import copy
import itertools
import random

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from support import random_graphs
from support.dimension_cases import CASES
from support.shard_cases import device_mesh
from support.sharding import MODELS, whole
from torchtailor.graph.export import ExportError
from torchtailor.passes.shard.collectives import GroupCollectives
from torchtailor.passes.shard.groups import Groups
from torchtailor.passes.shard.lowering import real_code
from torchtailor.passes.shard.problem import Assignment, Capture, Problem
from torchtailor.passes.shard.weights import distributed
from torchtailor.passes.weight_files import stored_names
from torchtailor.profiling.step import make_step
from torchtailor.records.shard import Link, Setting
from torchtailor.state.structure import flatten


def problem_of(model, args, kwargs, mesh):
    setting = Setting(mesh, (Link(1e-6, 1e9),) * len(mesh), None, False, False, False, 1.0)
    return Problem(Capture(make_step(model, args, kwargs, train=True), setting, torch.device("cpu")), setting)


def results(function, model, args, kwargs):
    """The outputs, the gradients for fixed weights on those, and the buffers and inputs afterwards."""
    leaves = tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), (args, kwargs)
    )
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, leaves)
    outputs, generator = flatten(function(model, args, kwargs)).tensors, torch.Generator().manual_seed(0)
    if ends := [output for output in outputs if output.requires_grad]:
        torch.autograd.backward(
            ends, [torch.randn(end.shape, dtype=end.dtype, generator=generator) for end in ends]
        )
    owners = [*model.parameters(), *flatten(leaves).tensors]
    return (
        outputs,
        [t.grad if t.grad is None else whole(t.grad) for t in owners],
        list(model.buffers()),
        flatten((args, kwargs)).tensors,
    )


def assert_same(problem, strategies, model, args, kwargs, rng, tolerance=1e-9):
    source, comm = problem.source, GroupCollectives(device_mesh(problem.mesh))
    ways = {
        node: [None] if node in source.rigid else [None, *range(len(source.shapes[node]))]
        for node in source.weights
    }
    dims = {
        name: tuple(rng.choice(ways[node]) for _ in problem.mesh) for node, name in source.weights.items()
    }
    comm.only_exchanges = rng.random() < 0.5  # else the collectives that NCCL would run
    bucket_bytes = rng.choice([0, 1, 2000, 1 << 30])
    assignment = Assignment(strategies, problem.weight_layouts(dims), bucket_bytes=bucket_bytes)
    program = real_code(problem, assignment, comm)
    sharded = distributed(model, dims, comm, stored_names(model), allocate=False)
    found = results(
        lambda *call: source.exported.run(*call, graph=lambda *xs: program(0, *xs)), sharded, args, kwargs
    )
    expected = results(lambda each, args, kwargs: each(*args, **kwargs), copy.deepcopy(model), args, kwargs)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_same_with_random_cuts(model, args, kwargs, mesh, draws, tolerance=1e-9):
    problem, rng = problem_of(model, args, kwargs, mesh), random.Random(0)
    offered = {node: options for node, (_, options) in Groups(problem, {}).ops.items()}
    for _ in range(draws):
        strategies = {
            node: rng.choice([*options.strategies, *options.kind.strategies(frozenset())])
            for node, options in offered.items()
        }
        assert_same(problem, strategies, model, args, kwargs, rng, tolerance)


def random_cuts_of_a_model(name, mesh, draws):
    model, args, kwargs = MODELS[name]()
    # transformers computes its norms and losses in float32.
    assert_same_with_random_cuts(model.double(), tuple(x.double() for x in args), kwargs, mesh, draws, 1e-4)


class Weighted(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.weight = program, nn.Parameter(random_graphs.matrices()[0].flip(0))

    def forward(self, x, y):
        return self.program(x @ self.weight, y)


def random_cuts_of_random_graphs(mesh, seeds):
    steps, trained = [*random_graphs.COMPUTING, *random_graphs.ALIASING, *random_graphs.WRITING], 0
    for seed in seeds:
        model, args = Weighted(random_graphs.Program(seed, steps)), tuple(random_graphs.matrices())
        try:
            results(lambda each, args, kwargs: each(*args), copy.deepcopy(model), args, {})
            trained += 1
        except RuntimeError:  # It writes to what backward needs.
            model.requires_grad_(False)
        assert_same_with_random_cuts(model, args, {}, mesh, draws=3)
    assert trained >= len(seeds) / 3


class Irregular(nn.Module):
    """Regions with modes of their own, sizes that depend on values, and an op that reads its storage."""

    def __init__(self):
        super().__init__()
        self.frozen, self.cast, self.last = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        with torch.no_grad():
            features = self.frozen(x).tanh()
        with torch.autocast("cpu", torch.bfloat16):
            rounded = self.cast(features * x)
        hidden = self.last(rounded.float()).t() + x
        return hidden.as_strided((3, 3), (7, 2)), hidden[x > 0].sum(), rounded


def random_cuts_of_irregular_ops(mesh):
    model, args = Irregular(), (torch.randn(6, 6),)
    kinds = problem_of(model, args, {}, mesh).kinds
    assert [len(kind.factors) for node, kind in kinds.items() if "linear" in node.name] == [3, 3, 3]
    assert_same_with_random_cuts(model, args, {}, mesh, draws=4, tolerance=0.1)  # bfloat16


class OneOp(nn.Module):
    def __init__(self, name, arguments):
        super().__init__()
        packet, _, overload = name.partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default")
        *args, kwargs = arguments if arguments and isinstance(arguments[-1], dict) else (*arguments, {})
        self.tensors = lambda: tuple(
            leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
        )

        def call(tensors):
            own_args, own_kwargs = tree_map_only(
                torch.Tensor, lambda _: next(tensors).clone(), (args, kwargs)
            )
            return op(*own_args, **own_kwargs)

        self.call = call

    def forward(self, *tensors):
        return self.call(iter(tensors))


def every_strategy_of_every_rule(mesh, stride):
    count, rng = 0, random.Random(0)
    for name, build in CASES[::stride]:
        model = OneOp(name, build(*rng.sample([4, 6, 7, 8], 4))[1:])
        args = tuple(t.requires_grad_(t.is_floating_point()) for t in model.tensors())
        try:
            results(lambda each, args, kwargs: each(*args), model, args, {})
        except RuntimeError:  # It has no derivative.
            args = tuple(t.detach() for t in args)
        try:
            problem = problem_of(model, args, {}, mesh)
        except ExportError:  # The op reads values.
            continue
        if "empty" in name or any(map(problem.source.effects.is_random, problem.source.ops)):
            continue
        each = {node: kind.strategies(frozenset()) for node, kind in problem.kinds.items()}
        for row in itertools.islice(
            zip(*map(itertools.cycle, each.values()), strict=True), max(map(len, each.values()), default=0)
        ):
            try:
                assert_same(problem, dict(zip(each, row, strict=True)), model, args, {}, rng, 1e-6)
            except Exception as error:
                error.add_note(f"In {name}, cut as {[strategy.code for strategy in row]}.")
                raise
            count += 1
    assert count >= len(CASES[::stride])
