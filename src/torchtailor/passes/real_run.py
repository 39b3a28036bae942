"""Running a user's model for real: leaving no trace, and reading the allocator's own peak."""

import contextlib
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

from torchtailor._torch.export import storage_key
from torchtailor.errors import InputError
from torchtailor.graph.state import borrowed, model_tensors
from torchtailor.graph.structure import build, flatten

Call = tuple[tuple[Any, ...], dict[str, Any]]


def copy_call(args: Any, kwargs: Any) -> Call:
    """Arguments that the model may change: new tensors, in new containers and caches."""
    flat = flatten(((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {})))
    if any(tensor.is_meta for tensor in flat.tensors):
        raise InputError("verify really runs the model, so it needs real inputs, not `meta` ones.")
    copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in flat.tensors]
    call: Call = build(flat.structure, copies)[0]
    return call


@contextlib.contextmanager
def restored(*models: nn.Module) -> Iterator[None]:
    """Put back attributes, values, gradients and random generators. Gradients start absent."""
    tensors = list({id(t): t for model in models for t in model_tensors(model).values()}.values())
    if any(parameter.is_meta for model in models for parameter in model.parameters()):
        raise InputError("verify really runs the model, so it needs real weights, not `meta` ones.")
    plain = [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta]
    values = [tensor.detach().to("cpu", copy=True) for tensor in plain]
    gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
    with contextlib.ExitStack() as stack:
        for model in models:
            stack.enter_context(borrowed(model))
        stack.enter_context(same_draws())
        try:
            for tensor, _ in gradients:
                tensor.grad = None
            yield
        finally:
            for tensor, value in zip(plain, values, strict=True):
                if tensor.layout != torch.strided or not torch.equal(tensor.detach().cpu(), value):
                    tensor.data.copy_(value)
            for tensor, gradient in gradients:
                tensor.grad = gradient


@contextlib.contextmanager
def same_draws() -> Iterator[None]:
    """Rewind torch's, NumPy's and Python's generators afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def allocator_peak(step: Callable[[], object], resident: Iterable[Tensor]) -> int:
    """The bytes of `resident` plus the most that `step` adds, on their GPU if any is on one."""
    sizes = {
        (t.device, storage_key(t)): t.untyped_storage().nbytes()
        for t in resident
        if t.layout == torch.strided
    }
    device = next((device for device, _ in sizes if device.type == "cuda"), torch.device("cpu"))
    added = _gpu_rise(step, device) if device.type == "cuda" else _cpu_rise(step)
    return added + sum(size for (place, _), size in sizes.items() if place == device)


def _gpu_rise(step: Callable[[], object], device: torch.device) -> int:
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    step()
    return torch.cuda.max_memory_allocated(device) - before


@contextlib.contextmanager
def _quiet_profiler() -> Iterator[None]:
    """It logs each start and stop to stderr, unless this variable is set when it first runs."""
    is_ours = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if is_ours:
            del os.environ["KINETO_LOG_LEVEL"]


def _cpu_rise(step: Callable[[], object]) -> int:
    with _quiet_profiler(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        step()
    results = recording.profiler.kineto_results  # type: ignore[union-attr]
    events = [e for e in results.events() if e.name() == "[memory]" and e.device_type().name == "CPU"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return int(max(itertools.accumulate(changes, initial=0)))
