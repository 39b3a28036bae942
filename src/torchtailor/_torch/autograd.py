"""Where autograd is, and what it is doing."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.utils.checkpoint
from torch import _C
from torch.autograd.graph import saved_tensors_hooks

next_node_number = torch.autograd._get_sequence_nr
"""The number that this thread's next autograd node will get."""

_current_node = _C._current_autograd_node
_OUTER_NODE: ContextVar[Any] = ContextVar("outer_node", default=None)


def running_node() -> Any:
    """Return the node whose backward this thread is in, if any."""
    node = _current_node()
    return None if node is None or node is _OUTER_NODE.get() else node


@contextlib.contextmanager
def outside_backward() -> Iterator[None]:
    """Hide the running node from the block. A hook or a reentrant checkpoint may start a trace."""
    token = _OUTER_NODE.set(_current_node())
    try:
        yield
    finally:
        _OUTER_NODE.reset(token)


def is_transforming() -> bool:
    """Whether a transform of `torch.func`, such as `grad` or `vmap`, is running."""
    return _C._are_functorch_transforms_active()


def keeps_graph() -> bool:
    """Whether the running backward pass was told to retain its graph."""
    return _C._autograd._get_current_graph_task_keep_graph()


def is_needed(node: Any) -> bool:
    """Whether the running backward pass has any use for a gradient that goes to this node."""
    try:
        return _C._will_engine_execute_node(node)
    except RuntimeError:  # a leaf whose gradient `autograd.grad` is to return
        return True


def node_number(node: Any) -> int:
    return node._sequence_nr()  # type: ignore[no-any-return]


def run_when_ready(nodes: Iterable[Any]) -> None:
    """Have backward run these nodes as soon as it can, and of two the earlier. It runs the newest first."""
    for position, node in enumerate(dict.fromkeys(nodes)):
        node._set_sequence_nr(2**62 - position)


def accumulated_leaf(node: Any) -> torch.Tensor | None:
    """The tensor whose `.grad` this node fills, if it is that kind of node."""
    return node.variable if isinstance(node, _C._functions.AccumulateGrad) else None


def is_written_in_python(node: Any) -> bool:
    """Whether a node is that of a custom `autograd.Function`."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)


def gradient_spec(edge: Any) -> tuple[tuple[int, ...], torch.dtype]:
    """Return the shape and dtype of the gradients that a `GradientEdge` takes."""
    metadata = edge.node._input_metadata[edge.output_nr]
    return tuple(metadata.shape), metadata.dtype


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(tensor) and bool(
        tensor._backward_hooks or tensor._post_accumulate_grad_hooks
    )


def feeds_one_input_twice(node: Any) -> bool:
    """As the backward of `x * x` does."""
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    return len(set(edges)) < len(edges)


def could_be_summed_into(gradient: torch.Tensor) -> bool:
    """Autograd's test for adding to a gradient in place, less Python's own reference to the storage."""
    is_sole_user = _C._storage_Use_Count(gradient.untyped_storage()._cdata) == 2
    return is_sole_user and torch.ops.aten.is_non_overlapping_and_dense(gradient)


def own_saving_hooks(
    pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], Any]
) -> saved_tensors_hooks:
    """Saved-tensor hooks that torch's selective checkpointing does not take for the user's, and refuse."""
    marked: Any = functools.partial(pack)
    marked._checkpoint_internal = True
    marked._user_hooks = getattr(torch.utils.checkpoint, "_current_user_saved_tensors_hooks", lambda: None)()
    return saved_tensors_hooks(marked, unpack)


def open_checkpoint() -> object | None:
    """A token for the innermost non-reentrant checkpoint whose forward is running."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is not None and getattr(hooks[0], "__qualname__", "").startswith("_checkpoint_hook"):
        return hooks[0]
    return None
