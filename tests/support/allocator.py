"""The truth about memory on a CPU, from the allocator's own events. Uses nothing of torchtailor."""

import contextlib
import gc
import itertools
from collections.abc import Mapping

import torch
from torch.profiler import ProfilerActivity, profile


def allocations(function):
    """The signed size of each allocation and release during `function()`, in order."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        function()
    events = (event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]")
    return [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]


def transient_peak(function):
    """The most bytes that `function()` held beyond those alive before it. It must free nothing older."""
    return max(itertools.accumulate(allocations(function), initial=0))


def peak_since_birth(prepare):
    """The whole peak of the second call of what `prepare()` returns, which must allocate all that it uses."""
    marker = 123_457

    def run():
        step = prepare()
        step()
        gc.collect()
        torch.empty(marker, dtype=torch.uint8)
        step()
        # The allocator forgets a block only while it is watched, and would count it against a later test.
        del step
        gc.collect()

    gc.collect()
    changes = allocations(run)
    return max(list(itertools.accumulate(changes))[changes.index(-marker) :])


def tensors_of(value):
    if isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, Mapping):
        value = list(value.values())
    return [t for item in value for t in tensors_of(item)] if isinstance(value, (list, tuple)) else []


def _parts(tensor):
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else None
    inner = [getattr(tensor, name) for name in names or ()]
    return [part for each in tensors_of(inner) for part in _parts(each)] if names else [tensor]


def storage_bytes(tensors):
    """A subclass that only wraps other tensors, as torchao's weights do, takes what those take."""
    tensors = [part for tensor in tensors for part in _parts(tensor)]
    return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values())


def default_loss(output):
    if getattr(output, "loss", None) is not None:
        return output.loss
    return sum(t.sum() for t in tensors_of(output) if t.is_floating_point())


def real_peak(
    model, args=(), kwargs=None, *, train=False, loss=None, optimizer=None, accumulate=1, autocast=None
):
    """The whole peak of a real step in steady state, which trains `model`. `optimizer` is a factory."""
    args, kwargs = (args,) if isinstance(args, torch.Tensor) else args, kwargs or {}
    inputs = tensors_of([args, kwargs])
    if train != model.training:
        model.train(train)
    stepper = optimizer([p for p in model.parameters() if p.requires_grad]) if optimizer else None

    def forward():
        with torch.autocast("cpu", dtype=autocast) if autocast else contextlib.nullcontext():
            output = model(*args, **kwargs)
            return (loss or default_loss)(output) if train else output

    def step():
        if not train:
            with torch.no_grad():
                forward()
            return
        for _ in range(accumulate):
            forward().backward()
        if stepper:
            stepper.step()
        for leaf in (*model.parameters(), *inputs):
            leaf.grad = None

    step()
    state = tensors_of(list(stepper.state.values())) if stepper else []
    return storage_bytes([*model.parameters(), *model.buffers(), *inputs, *state]) + transient_peak(step)
