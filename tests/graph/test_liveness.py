import pytest
import torch
from torch import fx, nn

from support.allocator import transient_peak
from torchtailor.errors import InputError
from torchtailor.graph.export import export
from torchtailor.graph.liveness import Liveness


class Model(nn.Module):
    def forward(self, x):
        row = (x @ x.mT).relu_()[0]
        return torch.cat([x, x.sin()]).sum(1)[:50] + row


def test_the_peak_is_the_allocators():
    model, x = Model(), torch.randn(50, 8)
    exported = export(model, x)
    liveness = Liveness(exported.graph_module)
    assert liveness.live[liveness.peak] == transient_peak(lambda: exported.run(model, x))
    assert [(s.maker.name, s.nbytes) for s in liveness.alive_at(liveness.peak)] == [
        ("matmul", 10_000),
        ("sin", 1_600),
        ("cat", 3_200),
    ]


def test_a_graph_without_values_is_refused():
    with pytest.raises(InputError, match="example values"):
        Liveness(fx.symbolic_trace(Model()))
