"""The private parts of Dynamo that a `torch.compile` back end needs."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import config
from torch._guards import compile_context, detect_fake_mode, tracing
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx

from torchtailor._torch.symbolic import Symbolic

aten = torch.ops.aten


@contextlib.contextmanager
def outside_compilation() -> Iterator[None]:
    """Hide a compilation in progress, whose fake mode and symbols an export would take for its own."""
    with tracing(None), compile_context(None), unset_fake_temporarily():
        yield


def concrete(value: Any) -> Any:
    """Return one of Dynamo's example inputs at its present size. `int` would fix the graph to that size."""
    if isinstance(value, Symbolic):
        return value.node.hint
    if isinstance(value, FakeTensor):
        shape, strides = (list(map(concrete, sizes)) for sizes in (value.shape, value.stride()))
        return torch.empty_strided(shape, strides, dtype=value.dtype, device="meta")
    return value


def example_of(node: fx.Node) -> Any:
    """Return the example value that export or Dynamo left on a node."""
    return node.meta.get("val", node.meta.get("example_value"))


def is_module_state(placeholder: fx.Node) -> bool:
    """Whether an input of Dynamo's graph is a parameter or a buffer."""
    return "_dynamo_static_input_type" in placeholder.meta.get("tensor_dict", {})


def lowered(graph_module: fx.GraphModule, examples: Sequence[Any]) -> fx.GraphModule | None:
    """Trace Dynamo's graph into ATen ops for inference, spelt as export spells them.

    The trace uses Dynamo's own symbols, so whatever it assumes of a size becomes one of Dynamo's guards.
    `None` for a graph that leaves the grad mode changed, which is more than inference.
    """
    mode: Any = detect_fake_mode(examples)
    fakes = [mode.from_tensor(each) if isinstance(each, Tensor) else each for each in examples]
    switches = graph_module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
    if switches and switches[-1].args != (torch.is_grad_enabled(),):
        return None
    with mode, torch.no_grad(), fx.traceback.preserve_node_meta():
        traced = make_fx(lambda *inputs: _ForInference(graph_module).run(*inputs), pre_dispatch=True)(*fakes)
    for node in reversed(traced.graph.nodes):
        is_unread = not node.users and (
            node.target is aten.item.default or isinstance(example_of(node), Symbolic)
        )
        if node.target is aten.detach_.default:  # `torch.tensor` leaves this false write behind
            node.replace_all_uses_with(node.args[0])
            traced.graph.erase_node(node)
        elif node.target is torch._C._set_grad_enabled or (is_unread and node.op == "call_function"):
            traced.graph.erase_node(node)
    traced.recompile()
    return traced


class _ForInference(fx.Interpreter):
    """Runs a checkpointed region as plain code, and fixes the floats that modules keep as settings.

    With `dynamic=True` Dynamo passes each such float in a tensor, and reading it would cut the graph.
    """

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        if (
            isinstance(value, torch.SymFloat)
            and node.target == "item"
            and not config.assume_static_by_default
        ):
            argument = node.all_input_nodes[0].meta.get("grapharg")
            if argument is not None and argument.pass_arg_as_tensor and "]." in argument.source.name:
                return float(value)  # This adds a guard.
        return value

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is torch.ops.higher_order.tag_activation_checkpoint:
            return _ForInference(args[0]).run(*args[1:])
        return super().call_function(target, args, kwargs)
