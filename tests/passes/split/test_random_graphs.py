import copy
import itertools
import operator
import os

import pytest
import torch

import torchtailor as tt
from support.split_graphs import EFFECTS, PURE, TUPLES, random_graph, separate_memory
from torchtailor.graph.effects import Effects

ROUNDS = 20 if os.environ.get("TORCHTAILOR_SLOW") else 1


def observed(module, state):
    """The outputs, inputs and state after two calls, and the next random number."""
    torch.manual_seed(1)
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    outputs = [tensor.clone() for _ in range(2) for tensor in module(*inputs)]
    return outputs, inputs, state.state_dict(), torch.rand(1)


@pytest.mark.parametrize("options", [{}, {"min_size": 3}, {"max_parts": 2}], ids=str)
def test_views_writes_and_draws_keep_their_effect(options):
    offloaded = total = 0
    for seed in range(30 * ROUNDS):
        model, refused = random_graph(f"{options}{seed}", 4 + seed % 20, PURE * 3 + TUPLES + EFFECTS)
        inputs = torch.randn(4, 4), torch.randn(4, 4)
        plan = tt.split(
            model, inputs, supports=lambda node, refused=refused: node.name not in refused, **options
        )
        original = copy.deepcopy(model)
        expected = observed(original, original)
        for backend in (None, separate_memory):
            twin = copy.deepcopy(model)
            found = observed(plan.apply(twin, backend=backend), twin)
            torch.testing.assert_close(found, expected, msg=lambda text, seed=seed: f"seed {seed}: {text}")
        for part in plan.parts:
            assert part.ops and not (part.accelerated and refused.intersection(part.nodes))
        offloaded += sum(sum(part.ops.values()) for part in plan.parts if part.accelerated)
        total += sum(sum(part.ops.values()) for part in plan.parts)
    # Leaving everything on the CPU would pass all of the above.
    assert offloaded > 0.3 * total


def fewest_parts(model, accelerated):
    """By trying every division of the accelerator's ops into numbered parts."""
    effects = Effects(model)
    ops = [n for n in model.graph.nodes if n.op == "call_function" and n.target is not operator.getitem]
    earlier = {}  # For each node, the nearest accelerator ops before it, and whether the CPU lies between.
    for node in model.graph.nodes:
        earlier[node] = set()
        for before in effects.predecessors(node):
            on_cpu = before in ops and before.name not in accelerated
            earlier[node] |= {(op, gap or on_cpu) for op, gap in earlier[before]}
            earlier[node] |= {(before, False)} if before in ops and not on_cpu else set()
    mine = [node for node in ops if node.name in accelerated]
    for count in range(len(mine) + 1):
        for numbers in itertools.product(range(count), repeat=len(mine)):
            part = dict(zip(mine, numbers, strict=True))
            if all(part[op] + gap <= part[node] for node in mine for op, gap in earlier[node]):
                return count
    pytest.fail("no division works")


@pytest.mark.parametrize("kinds", [PURE + TUPLES, PURE * 2 + EFFECTS], ids=["pure", "with effects"])
def test_part_counts_match_brute_force(kinds):
    counts = set()
    for seed in range(30 * ROUNDS):
        model, refused = random_graph(seed, 8, [kind for kind in kinds if kind is not EFFECTS[9]])
        plan = tt.split(
            model, (torch.ones(4, 4), torch.ones(4, 4)), supports=lambda n, no=refused: n.name not in no
        )
        parts = [part for part in plan.parts if part.accelerated]
        if len(kinds) == len(PURE + TUPLES):
            assert {op.node for op in plan.left_behind} == refused
        assert len(parts) == fewest_parts(model, {name for part in parts for name in part.nodes}), seed
        counts.add(len(parts))
    assert counts >= {1, 2, 3}
