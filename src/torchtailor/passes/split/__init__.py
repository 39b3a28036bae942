"""`split`: a graph cut into parts for an accelerator and parts for the CPU."""

import contextlib
import functools
import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn
from torch.export import ExportedProgram

from torchtailor.errors import TraceError
from torchtailor.graph.export import ExportError
from torchtailor.hardware.devices import DeviceLike
from torchtailor.passes.fingerprint import fingerprint
from torchtailor.passes.split import onnx_runtime
from torchtailor.passes.split.backends import Backend
from torchtailor.passes.split.capture import ModelGraph, as_module, call_for, capture
from torchtailor.passes.split.division import checked_options, divide
from torchtailor.passes.split.dry_run import deferred_profile
from torchtailor.passes.split.example import to_json, without_values
from torchtailor.passes.split.pieces import find_pieces, is_real
from torchtailor.passes.split.plan import SplitPlan
from torchtailor.passes.split.support import Supports
from torchtailor.profiling.estimate import estimate
from torchtailor.profiling.isolation import collector_paused
from torchtailor.profiling.measure import measure
from torchtailor.profiling.step import Call
from torchtailor.report.profile import Profile


@collector_paused()
def split(
    model: nn.Module | ExportedProgram,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    supports: Supports = None,
    backend: Backend = None,
    min_size: int = 1,
    max_parts: int | None = None,
    device: DeviceLike = None,
    exclude: Iterable[Any] = (),
    together: Iterable[Iterable[Any]] = (),
    must_pay: bool = True,
) -> SplitPlan:
    """Plan the fewest accelerator parts that hold all that the accelerator can take.

    Args:
        model: a module, which is exported in its present mode; an `ExportedProgram`; or any `GraphModule`.
            If a module does not export, its largest submodules that do are split, and the rest stays Python.
        args, kwargs: example inputs, real or `meta`. An `ExportedProgram` has its own.
        supports: a `node -> bool`, a collection of ops, or an `OperatorSupportBase`. By default every op.
            ONNX Runtime gets only those for which it is found to give PyTorch's values.
        backend: `"onnxruntime"`, `"inductor"`, a torch device, or a `torch.compile` back-end function.
            By default the parts stay `GraphModule`s.
        min_size: accelerator parts with fewer ops go to the CPU.
        max_parts: keep only this many accelerator parts, those with the most FLOPs.
        device: the accelerator. Each part must fit its memory and, with `must_pay`, be predicted to save
            more time than its transfers cost.
        exclude: names of nodes or modules, and ops, to leave on the CPU.
        together: groups of those, each of which must share a part.
    """
    module, call = as_module(model), call_for(model, args, kwargs)
    options = checked_options(
        supports=supports,
        backend=backend,
        min_size=min_size,
        max_parts=max_parts,
        device=device,
        exclude=exclude,
        together=together,
        must_pay=must_pay,
    )
    make_plan = functools.partial(
        SplitPlan,
        model=fingerprint(module),
        backend=options.backend,
        device=options.accelerator.name if options.accelerator else None,
        training=module.training,
        example=to_json(call),
        tried=options.backend == onnx_runtime.NAME,
    )
    try:
        captured, gradients = _capture(module, call, wants_gradients=backend is None)
    except ExportError as refusal:
        pieces = find_pieces(module, call, options, refusal)
        profile, digests = _profile(module, call), repr([(p.module, p.graph) for p in pieces.pieces])
        plan = make_plan(
            before=profile,
            after=profile,
            parts=pieces.parts,
            left_behind=pieces.left_behind,
            graph=hashlib.sha256(digests.encode()).hexdigest()[:16],
            writes_inputs=False,
            gradients=backend is None,
            pieces=pieces.pieces,
        )
        vars(plan)["_piece_calls"] = pieces.examples
    else:
        found = divide(captured, options)
        is_traceable = captured.exported and not captured.outcomes
        plan = make_plan(
            before=estimate(module, *call, device=captured.home) if is_traceable else found.profile,
            after=found.profile,  # Until `_defer_after` replaces it.
            parts=found.parts,
            left_behind=found.left_behind,
            graph=captured.digest,
            writes_inputs=found.writes_inputs,
            gradients=gradients,
        )
        plan._defer_after(deferred_profile(captured, found.parts))
    # What a file cannot hold, this object still can.
    vars(plan).update(_given_backend=backend, _example_call=without_values(call))
    return plan


def _profile(module: nn.Module, call: Call) -> Profile:
    """Code that does not export may not run on ghosts either."""
    try:
        return estimate(module, *call)
    except TraceError:
        if not is_real(module, call):
            raise
        return measure(module, *call, warmup=0, repeat=1)


def _capture(module: nn.Module, call: Call, *, wants_gradients: bool) -> tuple[ModelGraph, bool]:
    """A graph cannot hold a custom backward, but is still good for inference."""
    if wants_gradients:
        with contextlib.suppress(ExportError):
            return capture(module, call, gradients=True), True
    return capture(module, call, gradients=False), False
