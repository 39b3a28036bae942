"""Spatial tiles beside diffusers' `enable_tiling` and checkpointing by hand, and how long they take to plan.

Run from the repository's root: python benchmarks/tiles.py [vae] [resolution] [monai] [planning] [ranking]
Times are the least CPU seconds of interleaved rounds, on one thread. Memory is the allocator's own count,
less the weights and inputs. An error is the largest difference from the plain result, over its largest value.
"""

import copy
import functools
import sys
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils.checkpoint import checkpoint

import torchtailor as tt
from torchtailor.passes.chunk import inference

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support import tile_models as models
from support.allocator import transient_peak
from support.chunk_models import share_of

ROUNDS = 2


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def compare(title, runs, plans):
    """The first of `runs` is the plain one."""
    results = {name: run() for name, run in runs.items()}
    peaks = {name: transient_peak(run) for name, run in runs.items()}
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(ROUNDS)]
    times, plain = {name: min(each[name] for each in rounds) for name in runs}, next(iter(runs))
    print(f"{title}: {peaks[plain] / 2**20:.0f} MiB, {times[plain]:.1f} s")
    for name in list(runs)[1:]:
        error = (results[name].float() - results[plain].float()).abs().max() / results[plain].abs().max()
        plan = plans.get(name)
        predicted = (
            f" (predicted {plan.after.seconds.total / plan.before.seconds.total:.2f}x)" if plan else ""
        )
        print(
            f"  {name:18} memory {peaks[name] / peaks[plain]:6.1%}  error {error:.0e}  "
            f"time {times[name] / times[plain]:.2f}x{predicted}",
            flush=True,
        )


def planned(verb, share, model, x, **step):
    return verb(model, x, budget=share if share == "min" else share_of(share, model, x, **step), **step)


def infer(function, x):
    with torch.no_grad():
        output = function(x)
    return getattr(output, "sample", output)


def gradients(model, x):
    found = torch.autograd.grad(model(x).square().mean(), list(model.parameters()))
    return found[0].flatten()  # the first layer's, which has come the longest way


def vae():
    model, latents = models.vae(), torch.randn(1, 4, 37, 35)
    plans = {f"chunk {share}": planned(tt.chunk, share, model.decode, latents) for share in (0.4, "min")}
    variants = {name: plan.apply(copy.deepcopy(model), inplace=True) for name, plan in plans.items()}
    tiled = variants["enable_tiling"] = copy.deepcopy(model)
    tiled.enable_tiling()
    tiled.tile_sample_min_size, tiled.tile_latent_min_size = 160, 20
    runs = {
        name: functools.partial(infer, each.decode, latents)
        for name, each in ({"": model} | variants).items()
    }
    compare("Stable Diffusion's decoder, to 296 x 280", runs, plans)


def resolution():
    for name, model, x in (
        ("EDSR, from 181 x 173", models.edsr(), torch.randn(1, 3, 181, 173)),
        ("VDSR, 401 x 331", models.vdsr(), torch.randn(1, 1, 401, 331)),
    ):
        plan = planned(tt.chunk, 0.1, model, x)
        variants = {"": model, "chunk 0.1": plan.apply(model)}
        compare(
            name,
            {key: functools.partial(infer, each, x) for key, each in variants.items()},
            {"chunk 0.1": plan},
        )


def monai():
    for name, model, x in (
        ("UNet, 144 x 112 x 112", models.monai_unet(), torch.randn(1, 1, 144, 112, 112)),
        ("DynUNet, 80 x 64 x 48", models.monai_dynunet(), torch.randn(1, 1, 80, 64, 48)),
    ):
        plans = {"fit 0.4": planned(tt.fit, 0.4, model, x, train=True)}
        by_hand = copy.deepcopy(model)
        for block in by_hand.modules():
            if type(block).__name__ in ("ResidualUnit", "UnetBasicBlock"):
                block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
        variants = {"": model, "fit 0.4": plans["fit 0.4"].apply(model), "checkpoints": by_hand}
        compare(name, {key: functools.partial(gradients, each, x) for key, each in variants.items()}, plans)


def planning():
    with torch.device("meta"):
        cases = {
            "decoder, 2,056 x 2,040": (
                tt.chunk,
                0.4,
                models.vae().decode,
                torch.randn(1, 4, 257, 255),
                False,
            ),
            "EDSR, from 1,081 x 1,921": (tt.chunk, 0.1, models.edsr(), torch.randn(1, 3, 1081, 1921), False),
            "UNet, 208 x 208 x 176": (
                tt.fit,
                0.4,
                models.monai_unet(),
                torch.randn(1, 1, 208, 208, 176),
                True,
            ),
            "DynUNet, the same": (
                tt.fit,
                0.4,
                models.monai_dynunet(),
                torch.randn(1, 1, 208, 208, 176),
                True,
            ),
        }
    for name, (verb, share, model, x, train) in cases.items():
        for device in ("h100", "cpu"):
            cells = []
            for budget in (share, "min"):
                start = time.process_time()
                plan = planned(verb, budget, model, x, train=train, device=device)
                before, after = plan.before, plan.after
                fixed = before.memory.parameters + before.memory.inputs
                memory = (after.memory.peak - fixed) / (before.memory.peak - fixed)
                slower = after.seconds.total / before.seconds.total
                cells.append(
                    f"{budget}: {time.process_time() - start:4.1f} s, {memory:5.1%} at {slower:.2f}x"
                )
            print(f"{name:26} {device:5}", "   ".join(cells), flush=True)


def ranking():
    """Tiles against the loops over channels that the search finds without them."""
    for dtype, size in ((torch.float32, 72), (torch.bfloat16, 48)):
        model, x = models.vae((64, 128), 1).decoder.to(dtype), torch.randn(1, 4, size, size, dtype=dtype)
        model.mid_block.attentions[0] = None
        plans = {"tiles 0.6": planned(tt.chunk, 0.6, model, x)}
        with mock.patch.object(inference, "large_convolutions", return_value=[]):
            plans["channels min"] = planned(tt.chunk, "min", model, x)
        variants = {"": model} | {name: plan.apply(model) for name, plan in plans.items()}
        runs = {name: functools.partial(infer, each, x) for name, each in variants.items()}
        compare(f"A small decoder in {dtype}", runs, plans)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    warnings.filterwarnings("ignore", 'budget="min"')
    for part in sys.argv[1:] or ("vae", "resolution", "monai", "planning"):
        globals()[part]()
