"""The truth about time: whole steps on a real device, by the wall clock. Uses nothing of torchtailor."""

import statistics
import time

import torch

from support.allocator import default_loss


def real_step(model, args=(), kwargs=None, *, train=False, optimizer=None, autocast=None):
    """A function that runs one step where the model is."""
    where = next(model.parameters()).device.type
    stepper = optimizer([p for p in model.parameters() if p.requires_grad]) if optimizer else None
    model.train(train)

    def step():
        with torch.autocast(where, autocast, enabled=autocast is not None), torch.set_grad_enabled(train):
            output = model(*args, **(kwargs or {}))
            output = default_loss(output) if train else output
        if train:
            output.backward()
            if stepper:
                stepper.step()
            model.zero_grad()

    return step


def real_seconds(step, *, on_gpu=False, rounds=3):
    """The median round, after warming up. On a GPU a round is several steps, so that the host runs ahead."""
    steps, finish = (3, torch.cuda.synchronize) if on_gpu else (1, lambda: None)

    def one_round():
        finish()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        finish()
        return (time.perf_counter() - start) / steps

    one_round()
    return statistics.median(one_round() for _ in range(rounds))
