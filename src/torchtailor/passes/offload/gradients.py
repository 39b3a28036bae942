"""Sends each gradient off the device as soon as backward has made it. It stays its weight's `grad`."""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from torchtailor._torch.dispatch import unintercepted
from torchtailor._torch.storage import DispatchSubclass, as_class, base_of
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.traits import traits_of
from torchtailor.passes.offload.places import Place, run_locals
from torchtailor.passes.offload.storages import Lease, Movable, can_move, enrol, leased, movable_of, readable
from torchtailor.trace.layout import Layout, map_leaves

_HOOKED = "torchtailor.offloads"


class OffloadedGradient(DispatchSubclass):
    """A gradient that comes to the device for each op on it, such as those of clipping and accumulation."""

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if traits_of(op).is_view:
            with torch.inference_mode(args[0].is_inference()):
                return map_leaves(Tensor, _as_offloaded, op(*_plain(args), **_plain(kwargs)))
        lists = [value for value in args if isinstance(value, list)]
        if "foreach" in op.name() and len(lists) == 1 and len(args[0]) > 1:  # they would all come at once
            results = [_run(op, ([each], *args[1:]), kwargs) for each in args[0]]
            return results[0] and [result for (result,) in results]
        return _run(op, args, kwargs)

    def numpy(self, *, force: bool = False) -> Any:
        return readable(plain(self)).numpy(force=force)

    def tolist(self) -> Any:
        return readable(plain(self)).tolist()

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return readable(plain(self)).__reduce_ex__(protocol)


def plain(gradient: Tensor) -> Tensor:
    """Return a plain tensor on the same storage."""
    if type(gradient) is not OffloadedGradient:
        return gradient
    with unintercepted(), torch.inference_mode(gradient.is_inference()):
        return Layout.of(gradient).on(gradient.untyped_storage())


_plain = functools.partial(map_leaves, OffloadedGradient, plain)


def _as_offloaded(tensor: Tensor) -> Tensor:
    with unintercepted():
        return as_class(tensor, OffloadedGradient)


def _movables(values: Any) -> list[Movable]:
    return list(filter(None, (movable_of(t) for t in tensors_in(values) if type(t) is OffloadedGradient)))


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    call = Call(op, args, kwargs)
    written = [call[position] for position in traits_of(op).written]
    with leased() as lease:
        lease.hold(_movables(call.inputs), to_write=bool(written))
        result = op(*_plain(args), **_plain(kwargs))
        for movable in _movables(written):
            movable.send()
    return result


def accumulators(weights: Iterable[Tensor], place: Place, *, overlaps: bool) -> list[Any]:
    """Return autograd's nodes that fill these weights' `grad`, each with a hook that sends that away.

    Hooks on the weights would outlast the plan, and reach the original model. These go with the graph.
    """
    with unintercepted():
        nodes: dict[Any, Tensor] = {get_gradient_edge(weight).node: weight for weight in weights}
    for node, weight in nodes.items():
        if _HOOKED not in node.metadata:
            node.metadata[_HOOKED] = True
            node.register_hook(functools.partial(_send, weakref.ref(weight), place, overlaps))
    return list(nodes)


def _send(reference: "weakref.ref[Tensor]", place: Place, overlaps: bool, *_: object) -> None:
    """Keep this gradient until the next is made, so that its copy hides behind that one's computation."""
    weight = reference()
    if weight is None or (gradient := weight.grad) is None:
        return
    own = run_locals()
    lease: Lease = own.setdefault(_send, Lease())
    if type(gradient) is Tensor and _is_own(gradient):
        movable = movable_of(gradient) or enrol(gradient, place, "gradients")
        movable.send()
        weight.grad = _as_offloaded(gradient)
        if previous := own.get(OffloadedGradient, lambda: None)():
            previous.successor = weakref.ref(movable)
        own[OffloadedGradient] = weakref.ref(movable)
    elif (movable := movable_of(gradient)) is None:  # type: ignore[assignment]
        return
    successor = movable.successor and movable.successor()  # the next micro-batch adds to it next
    lease.end_with_backward()
    lease.hold(soon=[movable] * movable.is_here + [successor] * bool(successor and overlaps), to_write=True)  # type: ignore[list-item]
    if not overlaps:
        lease.hold()


def _is_own(gradient: Tensor) -> bool:
    """Return whether it has a storage to itself and no graph. DDP's may lie in a bucket."""
    is_leaf = base_of(gradient) is None and not gradient.requires_grad
    return is_leaf and can_move(gradient) and gradient.untyped_storage().nbytes() == gradient.nbytes
