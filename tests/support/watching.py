"""Small models and checks for tests of real runs."""

import time

import torch
from torch import nn
from torch.nn.modules import module as module_hooks
from torch.optim import optimizer as optimizer_hooks


def mlp():
    """On (4, 6): 192 + 96 MACs forward, and 192 + 2 * 96 backward."""
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, 3))


class Function(nn.Module):
    """`function(self, *inputs)`, with these submodules."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class _SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, seconds):
        ctx.seconds = seconds
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        time.sleep(ctx.seconds)
        return gradient, None


def sleeper(forward=0.0, backward=0.0):
    return Function(lambda _, x: (time.sleep(forward), _SlowBackward.apply(x, backward))[1])


def dispatch_keys():
    return str(torch._C._dispatch_tls_local_include_set())


def process_state():
    """All that a profiler could leave patched or hooked."""
    from torch._dynamo import eval_frame

    tables = [value for name, value in vars(module_hooks).items() if name.startswith("_global_")]
    tables += [optimizer_hooks._global_optimizer_pre_hooks, optimizer_hooks._global_optimizer_post_hooks]
    return (
        [len(table) for table in tables if isinstance(table, dict)],
        torch.UntypedStorage.resize_,
        eval_frame._maybe_set_eval_frame,
        eval_frame._is_skip_guard_eval_unsafe_stance,
        module_hooks._has_any_global_hook,
        dispatch_keys(),
        torch._C._len_torch_dispatch_stack(),
        torch._C._is_multithreading_enabled(),
        torch.is_grad_enabled(),
    )


def macs_by_module(profile):
    return {name: cost.macs for name, cost in profile.modules.items()}
