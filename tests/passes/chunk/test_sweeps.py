"""Random convolutional networks, with any tensors kept and tiles of any length, against the plain network."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from support.chunk_models import Function
from torchtailor.graph.captured import CapturedGraph
from torchtailor.graph.export import export
from torchtailor.passes.chunk.program import program_of
from torchtailor.passes.chunk.tiles.rewriting import TiledGraph
from torchtailor.passes.chunk.tiles.schedule import Sweep, schedule
from torchtailor.passes.chunk.tiles.steps import Site, Steps
from torchtailor.passes.chunk.tiles.sweep import size_of

WIDTH = 4


def conv(rng, inputs=WIDTH, outputs=WIDTH):
    kernel, gap = rng.choice([1, 3, 3, 5]), rng.choice([1, 1, 2])
    mode = rng.choice(["zeros", "zeros", "zeros", "reflect", "replicate", "circular"])
    return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2 * gap, dilation=gap, padding_mode=mode)


def norm(rng):
    tracked = nn.InstanceNorm2d(WIDTH, affine=True, track_running_stats=True)
    return rng.choice([nn.GroupNorm(2, WIDTH), nn.BatchNorm2d(WIDTH), nn.InstanceNorm2d(WIDTH), tracked])


def down_and_up(rng, depth):
    """A level of a U-Net, whose way back up is made to fit the skip connection."""
    down = rng.choice(
        [nn.Conv2d(WIDTH, WIDTH, 3, 2, 1), nn.MaxPool2d(2, ceil_mode=True), nn.AvgPool2d(3, 2, 1)]
    )
    shuffle = nn.Sequential(conv(rng, outputs=4 * WIDTH), nn.PixelShuffle(2))
    up = rng.choice([nn.ConvTranspose2d(WIDTH, WIDTH, 4, 2, 1), shuffle, nn.Upsample(scale_factor=2), None])
    mode = rng.choice(["nearest", "bilinear", "bicubic"])

    def forward(self, x):
        low, (height, width) = self.inner(self.down(x)), x.shape[2:]
        back = self.up(low)[..., -height:, :width] if self.up else F.interpolate(low, x.shape[2:], mode=mode)
        return self.join(torch.cat([x, back], 1))

    return Function(forward, down=down, inner=network(rng, depth - 1), up=up, join=conv(rng, 2 * WIDTH))


def tokens(self, x):
    rows = self.linear(F.layer_norm(x.flatten(2).mT, (WIDTH,)))
    return rows.mT.reshape(x.shape).type_as(x)


def layer(rng, depth):
    makers = [
        lambda: conv(rng),
        lambda: nn.Sequential(conv(rng), nn.LeakyReLU(inplace=True)),
        lambda: nn.Sequential(conv(rng), norm(rng), nn.SiLU()),
        lambda: Function(lambda m, x: m.inner(x) + x, inner=nn.Sequential(norm(rng), conv(rng))),
        lambda: Function(lambda m, x: (lambda y: y.add_(F.pad(y, (1, -1, 2, -2))))(m.a(x)), a=conv(rng)),
        lambda: Function(
            lambda m, x: x * m.gate(x.mean((2, 3), keepdim=True)), gate=nn.Conv2d(WIDTH, WIDTH, 1)
        ),
        lambda: Function(
            lambda m, x: torch.mul(*m.wide(x).chunk(2, 1)).tanh(), wide=conv(rng, outputs=2 * WIDTH)
        ),
        lambda: Function(lambda m, x: m.causal(F.pad(x, (1, 1, 2, 0))), causal=nn.Conv2d(WIDTH, WIDTH, 3)),
        lambda: Function(lambda m, x: x + x.flip(2).cumsum(3).sin()),
        lambda: nn.Sequential(
            conv(rng), rng.choice([nn.Dropout, nn.Dropout2d])(0.3, inplace=rng.random() < 0.5)
        ),
        lambda: Function(tokens, linear=nn.Linear(WIDTH, WIDTH)),
        *[lambda: down_and_up(rng, depth)] * (3 if depth else 0),
    ]
    return rng.choice(makers)()


def network(rng, depth=2):
    return nn.Sequential(*(layer(rng, depth) for _ in range(rng.randint(1, 3))))


def tiled_at_random(graph, rng, train):
    seed = graph.nodes[0]
    cut = rng.choice(
        [cut for cut in graph.propagator.tile_cuts(seed) if cut.inputs[0] and cut.inputs[0].halo]
    )
    cuts = {node: cut for node, cut in graph.propagator.tiles(seed, cut).items() if rng.random() < 0.95}
    steps, share = Steps(graph, cuts, Site(), {}), rng.choice([0, 0.2, 0.5])
    items = schedule(
        steps, steps.forced | {each for each in steps.all if each.merge and rng.random() < share}
    )
    lengths = {item: rng.randint(1, max(size_of(item) // 2, 1)) for item in items if isinstance(item, Sweep)}
    tiled = TiledGraph(steps, items, lengths, train=train)
    return program_of(tiled, tiled.nodes)


@pytest.mark.parametrize("seed", [*range(7), 19])
def test_any_schedule_gives_the_plain_result(seed):
    rng, train = random.Random(seed), bool(seed % 2)
    torch.manual_seed(seed)
    ends = Function(lambda m, x: (m.last(x), x[:, :1].mean(2)), last=conv(rng))
    model = nn.Sequential(nn.Conv2d(2, WIDTH, 3, padding=1), network(rng), layer(rng, 1), ends).double()
    x = torch.randn(rng.randint(1, 2), 2, rng.randint(33, 40), rng.randint(33, 40), dtype=torch.float64)
    x.requires_grad_(train)

    def observed(run):
        own, source = copy.deepcopy(model), x.clone()
        torch.manual_seed(seed)
        outputs = run(own, source)
        loss = sum(each.sin().sum() for each in outputs)
        gradients = torch.autograd.grad(loss, [x, *own.parameters()]) if train else ()
        return outputs, gradients, source, list(own.buffers())

    with torch.set_grad_enabled(train):
        exported, wanted = export(model, (x,)), observed(nn.Module.__call__)
        graph = CapturedGraph(exported.graph_module, exported)
        for _ in range(3):
            program = tiled_at_random(graph, rng, train)
            found = observed(lambda own, source, run=program: exported.run(own, (source,), graph=run))
            torch.testing.assert_close(found, wanted)
