"""`get_model_profile` from DeepSpeed beside ours. Each of DeepSpeed's rows comes from a fresh process.

python benchmarks/deepspeed_counts.py
"""

import functools
import multiprocessing
import sys
from pathlib import Path

import torch
from torch import nn

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import zoo
from torchtailor.compat import deepspeed as ours


def alexnet():
    return zoo.torchvision_models().alexnet(), (torch.ones(1, 3, 224, 224),), {}


def transposed():
    return nn.ConvTranspose2d(6, 9, 3, stride=2, groups=3, bias=False), (torch.ones(2, 6, 5, 5),), {}


CASES = {
    "AlexNet": (alexnet, {}),
    "AlexNet, ignoring Linear": (alexnet, {"ignore_modules": [nn.Linear]}),
    "ConvTranspose2d": (transposed, {}),
    "GPT-2": (zoo.gpt2, {}),
    "BERT": (zoo.bert, {}),
    "Llama": (zoo.llama, {}),
    "Mixtral": (zoo.mixtral, {}),
    "LSTM": (zoo.lstm, {}),
    "TransformerEncoder": (zoo.transformer_encoder, {}),
}


@functools.cache
def built(name):
    return CASES[name][0]()


def first_and_third(package, name):
    (model, args, kwargs), options = built(name), CASES[name][1]
    options = {"args": list(args), "kwargs": kwargs, "print_profile": False, "as_string": False, **options}
    return [package.get_model_profile(model, **options) for _ in range(3)][::2]


def theirs(name):
    from deepspeed.profiling import flops_profiler

    return first_and_third(flops_profiler, name)


def main():
    import deepspeed

    torch.set_num_threads(1)
    print(f"torch {torch.__version__}, DeepSpeed {deepspeed.__version__}")
    print(f"{'MACs':26}{'ours':>14}{'DeepSpeed':>14}{'its 3rd run':>14}{'FLOPs ratio':>13}  same parameters")
    for name in CASES:
        built(name)
    # Forked before anything is profiled here, so that each starts unpatched.
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        results = pool.map(theirs, CASES, chunksize=1)
    for name, (first, third) in zip(CASES, results, strict=True):
        (flops, macs, params), again = first_and_third(ours, name)
        if again[1] != macs:
            sys.exit(f"Our count of {name} changed between runs.")
        print(
            f"{name:26}{macs:14,}{first[1]:14,}{third[1]:14,}{first[0] / flops:13.3f}  {first[2] == params}"
        )


if __name__ == "__main__":
    main()
