"""The truth about memory on a real GPU, from the allocator's statistics. Uses nothing of torchtailor."""

import gc
from typing import NamedTuple

import pytest
import torch

from support.allocator import default_loss

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

PRECISIONS = {
    "fp32": (torch.float32, None),
    "bf16": (torch.bfloat16, None),
    "autocast": (torch.float32, torch.bfloat16),
}
"""The dtype of the weights, and the one to autocast to."""

STEPS = {"inference": {}, "training": {"train": True, "optimizer": torch.optim.AdamW}}


class RealMemory(NamedTuple):
    allocated: int
    reserved: int


def empty_gpu():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def on_host(build, dtype=torch.float32):
    """A case whose weights were drawn on the GPU, which is far quicker."""
    with torch.device("cuda"):
        model, args, kwargs = build()

    def convert(tensor):
        return tensor.to(dtype) if tensor.is_floating_point() else tensor

    return model.to("cpu", dtype), tuple(map(convert, args)), {k: convert(v) for k, v in kwargs.items()}


def gpu_step(model, args=(), kwargs=None, *, train=False, optimizer=None, accumulate=1, autocast=None):
    """Moves the model and copies the inputs to the GPU. Returns a function that runs one step."""
    model.cuda().train(train)
    args, kwargs = [arg.cuda() for arg in args], {name: arg.cuda() for name, arg in (kwargs or {}).items()}
    stepper = optimizer([p for p in model.parameters() if p.requires_grad]) if optimizer else None

    def forward():
        with (
            torch.autocast("cuda", dtype=autocast, enabled=autocast is not None),
            torch.set_grad_enabled(train),
        ):
            output = model(*args, **kwargs)
            return default_loss(output) if train else output

    def step():
        if not train:
            forward()
            return
        for _ in range(accumulate):
            forward().backward()
        if stepper:
            stepper.step()
        model.zero_grad()

    return step


def real_gpu_memory(model, args=(), kwargs=None, *, steps=4, **options):
    """The last step's peak, and the most reserved since the model was moved. The model is on the host."""
    empty_gpu()
    before = RealMemory(torch.cuda.memory_allocated(), torch.cuda.memory_reserved())
    try:
        step = gpu_step(model, args, kwargs, **options)
        for _ in range(steps):
            torch.cuda.reset_peak_memory_stats()
            step()
        return RealMemory(
            torch.cuda.max_memory_allocated() - before.allocated,
            torch.cuda.max_memory_reserved() - before.reserved,
        )
    finally:
        model.zero_grad()
        model.cpu()
