import os

import pytest
import torch
from torch import nn

import torchtailor as tt
from support.watching import Function, macs_by_module, mlp, process_state

X = torch.ones(4, 6)
pytestmark = pytest.mark.filterwarnings("error:.*global hooks")


class Backend:
    """Counts compilations, and runs of what it compiled."""

    def __init__(self):
        self.compilations = self.runs = 0

    def __call__(self, graph, inputs):
        self.compilations += 1
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*arguments):
            self.runs += 1
            return compiled(*arguments)

        return run


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def wrapper_profiled(model, **options):
    compiled = torch.compile(model, **options)
    return compiled, compiled


def original_profiled(model, **options):
    return torch.compile(model, **options), model


def in_place(model, **options):
    model.compile(**options)
    return model, model


def forward_replaced(model, **options):
    model.forward = torch.compile(model.forward, **options)
    return model, model


def one_block(model, **options):
    model.block.compile(**options)
    return model, model


def network():
    block = Function(lambda self, x: self.inner(x), inner=mlp())
    return Function(lambda self, x: self.head(self.block(x)), block=block, head=nn.Linear(3, 2))


@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize(
    "compile_", [wrapper_profiled, original_profiled, in_place, forward_replaced, one_block]
)
def test_it_stays_compiled_and_is_counted_as_the_original(compile_, is_warm):
    model, backend = network(), Backend()
    expected = tt.estimate(model, X, train=True)
    run, profiled = compile_(model, backend=backend, fullgraph=True)
    before = process_state()
    if is_warm:
        run(X).sum().backward()
    with tt.Profiler(profiled) as profiler:
        for _ in range(2):
            run(X).sum().backward()
            profiler.step()
    run(X)
    profile = profiler.profile
    assert (backend.compilations, backend.runs) == (1, 3 + is_warm)
    assert process_state() == before
    names = {
        name: f"_orig_mod.{name}".rstrip(".") if profiled is not model else name for name in expected.modules
    }
    assert {name: profile.modules[names[name]].macs for name in names} == macs_by_module(expected)
    assert {profile.modules[name].calls for name in names.values()} == {1}
    assert (profile.macs, profile.measurement.samples, profile.uncounted) == (expected.macs, 4, ())
    assert profile.modules[names["block" if compile_ is one_block else ""]].seconds.backward > 0
    assert "timed whole" in str(profile)


def test_graph_breaks_and_inference_are_counted_once():
    def forward(self, x):
        x = self.first(x)
        torch._dynamo.graph_break()
        return self.second(x)

    model = torch.compile(
        Function(forward, first=nn.Linear(6, 8), second=nn.Linear(8, 3)), backend="aot_eager"
    )
    measured = tt.measure(model, X, train=True, optimizer="sgd")
    assert (measured.macs.forward, measured.macs.backward) == (288, 384)
    with torch.inference_mode(), tt.Profiler(model) as profiler:
        model(X)
    assert profiler.profile.macs.total == 288


def test_a_compiled_function_is_counted_inside_the_model_and_listed_outside_it():
    square = torch.compile(lambda x: x @ x.T, backend="aot_eager")
    model = Function(lambda self, x: square(self.layer(x)), layer=nn.Linear(6, 6))

    @torch.compile(backend="aot_eager")
    def loss(output):
        return output.sum()

    with tt.Profiler(model) as profiler:
        loss(model(X)).backward()
    profile = profiler.profile
    assert (profile.macs.forward, profile.macs.backward) == (144 + 96, 144 + 192)
    assert profile.uncounted == ("torch.compile(loss)",)


@pytest.mark.skipif(not os.environ.get("TORCHTAILOR_SLOW"), reason="Inductor calls a C++ compiler")
def test_inductor_compiles_both_directions_inside_a_window():
    model = mlp()
    compiled = torch.compile(model)
    with tt.Profiler(compiled) as profiler:
        compiled(X).sum().backward()
    gradient = model[0].weight.grad
    torch.testing.assert_close(gradient, torch.autograd.grad(model(X).sum(), model[0].weight)[0])
    assert (profiler.profile.macs.forward, profiler.profile.macs.backward) == (288, 384)
