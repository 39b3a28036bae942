"""The private parts of FX graphs that splitting needs."""

import copy
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx, nn
from torch.fx._lazy_graph_module import _LazyGraphModule

from torchtailor._torch.export import has_hooks, storage_key
from torchtailor._torch.schema import Op

_GUARDS = "_guards_fn"
_ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default


def drop_export_checks(graph_module: fx.GraphModule) -> None:
    """Give the module a copy of its graph without the checks of inputs and devices. Its code stays."""
    if any(map(_is_export_check, graph_module.graph.nodes)):
        graph = own_graph(graph_module)
        for node in filter(_is_export_check, list(graph.nodes)):
            graph.erase_node(node)


def own_graph(replica: fx.GraphModule) -> fx.Graph:
    """Give a replica a copy of its graph to change. Its code stays."""
    graph = vars(replica)["_graph"] = _copied(replica.graph)
    return graph


def _is_export_check(node: fx.Node) -> bool:
    return node.target is _ASSERT_METADATA or (node.op == "call_module" and node.target == _GUARDS)


def input_guards(graph_module: fx.GraphModule) -> Callable[..., None] | None:
    """What an exported module checks its flat inputs with."""
    guards = getattr(graph_module, _GUARDS, None)
    return None if guards is None else guards.forward


def copy_calling_convention(source: fx.Graph, target: fx.Graph) -> None:
    target.set_codegen(copy.copy(source._codegen))


def call_with_hooks(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """`module(*args, **kwargs)`, with another `forward`."""
    if not has_hooks(module):
        return forward(*args, **kwargs)
    shell = object.__new__(type(module))
    vars(shell).update(vars(module), forward=forward)
    return shell._call_impl(*args, **kwargs)


def generate_code(module: nn.Module) -> None:
    """Until then, a lazy `GraphModule` hides its signature."""
    if isinstance(module, _LazyGraphModule):
        module.real_recompile()


def drop_graph(replica: fx.GraphModule) -> None:
    """The graph leads back to the module that it was made for, and so keeps that one's weights alive."""
    del vars(replica)["_graph"]


def share_tables(owner: nn.Module, borrower: nn.Module) -> None:
    vars(borrower).update(_modules=owner._modules, _parameters=owner._parameters, _buffers=owner._buffers)


def weights_of(module: nn.Module) -> list[torch.Tensor]:
    """Its parameters and buffers, without the cost of naming them: this runs on every call."""
    found = [t for t in (*module._parameters.values(), *module._buffers.values()) if t is not None]
    for child in module._modules.values():
        found += () if child is None else weights_of(child)
    return found


def stamp(tensor: torch.Tensor) -> Hashable:
    """Changes when the tensor is written to, converted or replaced."""
    place = (tensor.storage_offset(), tensor.stride()) if tensor.layout is torch.strided else ()
    return storage_key(tensor), place, 0 if tensor.is_inference() else tensor._version


class MovesWithOriginal(nn.Module):
    """`to` and its kin reach `original` too, and leave the tensors that the two share as one."""

    def _original(self) -> nn.Module:
        raise NotImplementedError

    def _after_moving(self) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        converted: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        def once(tensor: torch.Tensor) -> torch.Tensor:
            if id(tensor) not in converted:
                converted[id(tensor)] = tensor, fn(tensor)
            return converted[id(tensor)][1]

        self._original()._apply(once)
        super()._apply(once, recurse)
        self._after_moving()
        return self


def inductor(graph_module: fx.GraphModule, inputs: list[torch.Tensor]) -> Any:
    """Compile without torch's check of custom ops on the first call, which fails under an interceptor."""
    from torch._functorch import config
    from torch._inductor.compile_fx import compile_fx

    unchecked = config.patch(check_custom_op_aliasing=False)
    return unchecked(unchecked(compile_fx)(graph_module, inputs))


def copy_of(graph_module: fx.GraphModule) -> fx.GraphModule:
    """With its own graph and the same weights."""
    return fx.GraphModule(graph_module, _copied(graph_module.graph))


def _copied(graph: fx.Graph) -> fx.Graph:
    """`deepcopy` would also copy the pytree specs, which warns."""
    copied = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        copies[node] = copied.node_copy(node, copies.__getitem__)
    copy_calling_convention(graph, copied)
    return copied


def reshapes_in_place(op: Op) -> bool:
    return torch.Tag.inplace_view in op.tags
