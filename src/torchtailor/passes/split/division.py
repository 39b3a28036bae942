"""Divides one captured graph into parts, as the options say."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from torchtailor.errors import InputError, TraceError
from torchtailor.hardware.devices import Device, DeviceLike, resolve_device
from torchtailor.passes.split import onnx_runtime, trial
from torchtailor.passes.split.backends import CALLABLE, Backend, backend_name, is_device
from torchtailor.passes.split.capture import ModelGraph
from torchtailor.passes.split.example import with_zeros
from torchtailor.passes.split.facts import observe
from torchtailor.passes.split.limits import Limits, limited_parts
from torchtailor.passes.split.partition import assign_levels
from torchtailor.passes.split.parts import PartReporter
from torchtailor.passes.split.placement import Placement
from torchtailor.passes.split.support import Names, Selector, Supports, listed, unsupported
from torchtailor.records.split import LeftBehind, Part
from torchtailor.report.profile import Profile


@dataclass(frozen=True)
class Options:
    """What `split` was asked for, checked."""

    backend: str | None
    supports: Supports = None
    accelerator: Device | None = None
    limits: Limits = field(default_factory=Limits)
    exclude: tuple[Any, ...] = ()
    together: tuple[tuple[Any, ...], ...] = ()
    trusts_supports: bool = True
    """Whether an op that `supports` names goes to a back end that cannot compile it, and fails in `apply`."""
    is_fragment: bool = False
    """Whether the graph is one of several, with Python around it. It may lack some of the names given."""


def checked_options(
    *,
    supports: Supports = None,
    backend: Backend = None,
    min_size: int = 1,
    max_parts: int | None = None,
    device: DeviceLike = None,
    exclude: Iterable[Any] = (),
    together: Iterable[Iterable[Any]] = (),
    must_pay: bool = True,
) -> Options:
    name, accelerator = backend_name(backend), _accelerator(device)
    limits = Limits(
        min_size=_count(min_size, "min_size"),
        max_parts=None if max_parts is None else _count(max_parts, "max_parts"),
        memory=accelerator.memory if accelerator else None,
        weights_stay=is_device(name),
        must_pay=must_pay and accelerator is not None,
    )
    groups = listed(together, "together")
    if any(isinstance(group, str) for group in groups):
        raise InputError(f"together takes groups of names, like together=[{tuple(groups)!r:.60}].")
    return Options(
        name,
        list(supports) if isinstance(supports, Iterator) else supports,
        accelerator,
        limits,
        tuple(listed(exclude, "exclude")),
        tuple(tuple(listed(group, "together")) for group in groups),
    )


def _count(value: Any, option: str) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or operator.index(value) < 0:
        raise InputError(f"{option} must be a whole number, not {value!r}.")
    return operator.index(value)


def _accelerator(device: DeviceLike) -> Device | None:
    if device is None or str(device).strip().lower() == "cpu":
        return None
    return resolve_device(device, torch.device("cpu"))


class Division(NamedTuple):
    parts: tuple[Part, ...]
    left_behind: tuple[LeftBehind, ...]
    writes_inputs: bool
    profile: Profile
    """Of the graph, undivided."""
    unknown: dict[str, InputError]
    """The names in the options that a fragment does not have."""


def divide(captured: ModelGraph, options: Options, path: str = "") -> Division:
    """Divide the graph of the module that the user knows as `path`."""
    facts, profile = observe(captured, captured.home)
    placement, names = Placement(facts, captured.effects, captured.output), Names(captured, path)
    elsewhere = observe(captured, options.accelerator)[0] if options.accelerator else None
    reporter = PartReporter(placement, names, elsewhere)
    selector = Selector([node for node in facts if node.op.startswith("call")], names)
    placement.refuse(selector.select(options.exclude, "exclude"), "it is excluded")
    pinned = [selector.select(group, "together") for group in options.together]
    if selector.unknown and not options.is_fragment:
        raise next(iter(selector.unknown.values()))
    if options.is_fragment and options.backend is not None:
        placement.refuse(_returned_views(placement), "the code around the graph may write through this view")
    _refuse_unsupported(captured, reporter, options)
    units = placement.settle(pinned)
    accelerated = [placement.nodes[members[0]] not in placement.reasons for members in units.members]
    levels = assign_levels(units, accelerated, placement.values(units))
    parts = limited_parts(levels, units, reporter, options.limits)
    left_behind = tuple(
        LeftBehind(node.name, names.op(node), names.module(node), placement.reasons[node])
        for node in placement.nodes
        if node in placement.reasons and not placement.is_unpacking(node)
    )
    writes_inputs = any(map(captured.effects.writers, captured.placeholders))
    return Division(parts, left_behind, writes_inputs, profile, selector.unknown)


def _returned_views(placement: Placement) -> Iterator[Node]:
    """Yield the views by which a result shares memory with an input or another result. Copies would not."""
    effects = placement.effects
    results = [node for node in placement.results if placement.facts[node].is_tensor]
    shared = (
        node
        for node in results
        if effects.is_external(node)
        or sum(effects.group(node) == effects.group(other) for other in results) > 1
    )
    pending, seen = list(shared), set[Node]()
    while pending:
        if (node := pending.pop()) not in seen and (bases := effects.bases(node)):
            seen.add(node)
            pending += bases
            if not (placement.is_unpacking(node) and not effects.bases(bases[0])):
                yield node


def _refuse_unsupported(captured: ModelGraph, reporter: PartReporter, options: Options) -> None:
    placement, supports = reporter.placement, options.supports
    ops = [
        node for node in placement.facts if node.op.startswith("call") and not placement.is_unpacking(node)
    ]
    if supports is not None:
        placement.refuse(unsupported(supports, ops, reporter.names, placement.facts), "it is not supported")
    if options.backend not in (None, CALLABLE):
        reason = "it may draw random numbers or change state, which the back end would do differently"
        placement.refuse(filter(reporter.is_stateful, ops), reason)
    if options.backend == onnx_runtime.NAME:
        candidates = [node for node in ops if node not in placement.reasons]
        is_vouched_for = supports is not None and options.trusts_supports
        for node, reason in trial.refusals(captured, candidates, placement.facts).items():
            if reason != trial.UNTAKEN or not is_vouched_for:
                placement.refuse([node], reason)


def untried_faults(captured: ModelGraph, parts: Iterable[Part]) -> dict[Node, str]:
    """Try the ops of accelerator parts that were planned without ONNX Runtime, and return its refusals."""
    try:
        facts = observe(captured, captured.home)[0]
    except TraceError:  # Some node needs values, and a plan keeps none.
        captured.call = with_zeros(captured.call, captured.home)
        facts = observe(captured, captured.home)[0]
    names = {name for part in parts if part.accelerated for name in part.nodes}
    placement = Placement(facts, captured.effects, captured.output)
    ops = [node for node in placement.nodes if node.name in names and not placement.is_unpacking(node)]
    return trial.refusals(captured, ops, facts)
