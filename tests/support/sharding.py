"""Small models to shard, and the checks that a rank makes of a sharded one."""

import contextlib
import copy
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn

from support.allocator import default_loss, storage_bytes, tensors_of, transient_peak
from support.zoo import hf_model, text_batch
from torchtailor.passes.shard.conventional import usual_styles
from torchtailor.passes.shard.formulation import Formulation, Space
from torchtailor.passes.shard.planner import optimizer_of
from torchtailor.passes.shard.problem import Capture, Problem
from torchtailor.passes.shard.search import Search
from torchtailor.profiling.step import make_step

FAST_LINKS = {"within": (0.0, 1e13)}
"""With which cutting pays even for the smallest model."""
_TOKENS = {"vocab_size": 131, "bos_token_id": 1, "eos_token_id": 2}
_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 70}


def mlp(batch=5):
    layers = nn.Linear(33, 130), nn.GELU(), nn.Linear(130, 67), nn.ReLU(inplace=True), nn.Linear(67, 9)
    return nn.Sequential(*layers), (torch.randn(batch, 33),), {}


def gpt2(batch=3):
    quiet = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    sizes = {"n_embd": 48, "n_layer": 2, "n_head": 3, "n_positions": 32}
    return (
        hf_model("AutoModelForCausalLM", "gpt2", **sizes, **quiet, **_TOKENS),
        (),
        text_batch(batch, 13, 131),
    )


def llama(batch=4):
    model = hf_model("AutoModelForCausalLM", "llama", num_key_value_heads=2, **_SIZES, **_TOKENS)
    return model, (), text_batch(batch, 16, 131)


def bert(batch=1):
    quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = hf_model(
        "AutoModelForMaskedLM", "bert", vocab_size=131, max_position_embeddings=32, **quiet, **_SIZES
    )
    return model, (), text_batch(batch, 18, 131)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.norm1, self.norm2 = nn.BatchNorm2d(width), nn.BatchNorm2d(width)

    def forward(self, x):
        out = self.norm2(self.conv2(self.norm1(self.conv1(x)).relu_()))
        out += x
        return out.relu_()


def resnet(batch=5):
    stem = nn.Conv2d(3, 10, 3, bias=False), nn.BatchNorm2d(10), nn.ReLU(inplace=True), nn.MaxPool2d(2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(10, 7)
    return nn.Sequential(*stem, Residual(10), Residual(10), *head), (torch.randn(batch, 3, 18, 18),), {}


MODELS = {build.__name__: build for build in (mlp, gpt2, llama, bert, resnet)}


def loss_of(output):
    return output.loss if hasattr(output, "loss") else output.square().mean()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def adamw(parameters):
    # With the usual epsilon, a gradient that is only rounding noise would move its weight a whole step.
    return torch.optim.AdamW(parameters, lr=1e-2, eps=1e-4)


def assert_same_training(model, sharded, args, kwargs, steps=3, loss=loss_of, tolerance=1e-4):
    """Outputs and gradients at every step, and weights and buffers after the last."""
    reference = copy.deepcopy(model)
    pairs = [(each, adamw(each.parameters())) for each in (reference, sharded)]
    close = {"rtol": 10 * tolerance, "atol": tolerance}
    for _ in range(steps):
        seen = []
        for each, optimizer in pairs:
            output = each(*args, **kwargs)
            loss(output).backward()
            gradients = {
                name: whole(p.grad).clone() for name, p in each.named_parameters() if p.grad is not None
            }
            seen.append((type(output), tensors_of(output), gradients))
            optimizer.step()
            optimizer.zero_grad()
        assert seen[0][0] is seen[1][0]
        torch.testing.assert_close(seen[1][1:], seen[0][1:], **close)
    found = {name: whole(value) for name, value in sharded.state_dict().items()}
    torch.testing.assert_close(found, dict(reference.state_dict()), **close)


def rank_peak(model, args, kwargs, optimizer=None, loss=default_loss, autocast=None, accumulate=1):
    """This rank's whole peak in steady state, by the allocator's own events. No optimizer means inference."""
    stepper = optimizer and optimizer([p for p in model.parameters() if p.requires_grad])

    def forward():
        with torch.autocast("cpu", autocast, enabled=bool(autocast)), torch.set_grad_enabled(bool(stepper)):
            output = model(*args, **kwargs)
            return loss(output) if stepper else None

    def step():
        if not stepper:
            forward()
            return
        for _ in range(accumulate):
            forward().backward()
        stepper.step()
        stepper.zero_grad()

    step()
    held = [*model.parameters(), *model.buffers(), *tensors_of([args, kwargs])]
    held += tensors_of(list(stepper.state.values())) if stepper else []
    return storage_bytes([t.to_local() if hasattr(t, "to_local") else t for t in held]) + transient_peak(step)


@contextlib.contextmanager
def spied_collectives(device_mesh):
    """Yields a list that gets `(kind, mesh dimension, bytes)` for each collective that is dispatched."""
    kinds = {"all_reduce_": "all-reduce", "all_to_all_single": "all-to-all"}
    names, seen = [group.group_name for group in device_mesh.get_all_groups()], []

    def spy(name):
        op = getattr(torch.ops._c10d_functional, name)

        def call(sent, *args):
            seen.append((kinds.get(name, "unplanned"), names.index(args[-1]), sent.nbytes))
            return op(sent, *args)

        return call

    spies = {name: spy(name) for name in (*kinds, "all_gather_into_tensor", "reduce_scatter_tensor")}
    unplanned = dict.fromkeys(("all_reduce", "all_gather", "all_gather_object", "broadcast"))
    with mock.patch.multiple(torch.ops._c10d_functional, **spies), mock.patch.multiple(dist, **unplanned):
        yield seen


def planned_on_gloo(plan):
    """There, gathers and scatters run as all-to-alls."""
    return [
        (c.kind if c.kind == "all-reduce" else "all-to-all", c.mesh_dim, c.nbytes) for c in plan.collectives
    ]


def hand_written(plan, model, args, kwargs, **step):
    """What the cost model makes of data parallelism, FSDP and Megatron's plan, in the setting of `plan`."""
    step = make_step(model, args, kwargs, **step)
    problem = Problem(Capture(step, plan.setting, torch.device("cpu")), plan.setting)
    search = Search(Formulation(Space(problem, {}, optimizer_of(step, plan.before))), time_limit=10)
    return {" x ".join(styles): search.conventional(styles) for styles in usual_styles(plan.mesh)}
