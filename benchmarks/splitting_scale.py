"""Time to split a graph and build its parts, beside torch's splitter. CPU seconds, on one thread.

Run from the repository's root: python benchmarks/splitting_scale.py [NODES ...]
"""

import contextlib
import gc
import io
import random
import sys
import time

import torch
from torch import fx, nn
from torch.fx.passes.operator_support import create_op_support
from torch.fx.passes.splitter_base import _SplitterBase, _SplitterSettingBase

import torchtailor as tt

aten = torch.ops.aten
SUPPORT = create_op_support(lambda modules, node: node.target is not aten.sin.default)
INPUT = torch.ones(2)


def graph_of(size, skips):
    """Every tenth op is unsupported. With `skips`, the others add one of the last 50 values."""
    draw, graph = random.Random(0), fx.Graph()
    values = [graph.placeholder("x")]
    for index in range(size):
        if index % 10 == 9:
            values.append(graph.call_function(aten.sin.default, (values[-1],)))
        elif skips:
            values.append(graph.call_function(aten.add.Tensor, (values[-1], draw.choice(values[-50:]))))
        else:
            values.append(graph.call_function(aten.relu.default, (values[-1],)))
    graph.output(values[-1])
    return fx.GraphModule(nn.Module(), graph)


def ours(model):
    return tt.split(model, INPUT, supports=SUPPORT).apply(model)


def torchs(model):
    with contextlib.redirect_stdout(io.StringIO()):
        return _SplitterBase(model, [INPUT], SUPPORT, _SplitterSettingBase())()


def seconds(splitter, size, skips):
    """To a split module, and to its first result: our parts generate their code when first called."""
    model = graph_of(size, skips)
    gc.collect()
    start = time.process_time()
    split = splitter(model)
    built = time.process_time()
    split(INPUT)
    return built - start, time.process_time() - start


def main(sizes):
    torch.set_num_threads(1)
    for splitter in (ours, torchs):
        seconds(splitter, 100, skips=True)
    print(f"{'graph':8}{'nodes':>8}{'ours':>9}{'per node':>11}{'torch':>9}{'ratio':>7}{'with a call':>13}")
    for skips in (False, True):
        for size in sizes:
            (mine, mine_called), (peer, peer_called) = (
                seconds(splitter, size, skips) for splitter in (ours, torchs)
            )
            name = "skips" if skips else "chain"
            ratios = f"{mine / peer:7.2f}{mine_called / peer_called:13.2f}"
            print(f"{name:8}{size:8}{mine:8.2f}s{mine / size * 1e6:8.0f} us{peer:8.2f}s{ratios}", flush=True)


if __name__ == "__main__":
    main([int(size) for size in sys.argv[1:]] or [50, 500, 5_000, 50_000])
