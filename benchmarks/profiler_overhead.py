"""A training step of GPT-2 small at 4 x 256: plain, under `Profiler`, under DeepSpeed's, and by `measure`.

python benchmarks/profiler_overhead.py [--rounds 2] [--device cuda] [--cpu-time]

DeepSpeed's row needs that package.
Exits with 1 if `measure` is off by over 5%, or if on a CPU `Profiler` adds over 10%.
"""

import argparse
import contextlib
import importlib.util
import statistics
import sys
import time

import torch
import transformers

import torchtailor as tt
from torchtailor.trace import timeline


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=2, help="timed steps for each row")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=256)
    parser.add_argument("--cpu-time", action="store_true", help="one thread's CPU time, for a busy machine")
    return parser.parse_args()


@contextlib.contextmanager
def deepspeed_window(model):
    from deepspeed.profiling.flops_profiler import FlopsProfiler

    profiler = FlopsProfiler(model)
    profiler.start_profile()
    yield
    profiler.end_profile()


@contextlib.contextmanager
def our_window(model):
    with tt.Profiler(model) as profiler:
        yield profiler.step


def main():
    options = parse_options()
    clock = time.perf_counter
    if options.cpu_time:
        torch.set_num_threads(1)
        clock = timeline.perf_counter = time.thread_time
    with torch.device(options.device):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
        ids = torch.randint(50257, (options.batch, options.seq))
    inputs, optimizer = {"input_ids": ids, "labels": ids}, torch.optim.AdamW(model.parameters())
    wait = torch.cuda.synchronize if options.device == "cuda" else lambda: None

    def seconds_in(window):
        with window(model) as end_step:
            wait()
            start = clock()
            model(**inputs).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if end_step:
                end_step()
            wait()
            return clock() - start

    windows = {"unprofiled": lambda _: contextlib.nullcontext(), "Profiler": our_window}
    if importlib.util.find_spec("deepspeed"):
        windows["DeepSpeed"] = deepspeed_window
    seconds_in(windows["unprofiled"])
    rounds = [{name: seconds_in(window) for name, window in windows.items()} for _ in range(options.rounds)]
    seconds = {name: statistics.median(each[name] for each in rounds) for name in windows}
    # The optimizer that has its state already needs no warm-up.
    step = {"train": True, "optimizer": lambda _: optimizer, "warmup": 0, "repeat": options.rounds}
    seconds["measure"] = tt.measure(model, (), inputs, **step).seconds.total

    place = (
        torch.cuda.get_device_name() if options.device == "cuda" else f"{torch.get_num_threads()} thread(s)"
    )
    print(f"torch {torch.__version__}, {place}, median of {options.rounds}")
    excess = {name: amount / seconds["unprofiled"] - 1 for name, amount in seconds.items()}
    for name, amount in seconds.items():
        print(f"{name:12} {amount:9.4f} s {excess[name]:+8.1%}")
    return int(abs(excess["measure"]) > 0.05 or (options.device == "cpu" and excess["Profiler"] > 0.1))


if __name__ == "__main__":
    sys.exit(main())
