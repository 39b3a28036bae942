"""Memory against time for a training step of an 8-layer Llama, beside other ways to save memory.

python benchmarks/fitting_tradeoff.py targets|peers|compiler|vocabulary [--rounds N] [--html FILE]

targets     `checkpoint` at half and a quarter of the memory
peers       transformers' checkpointing and `checkpoint_sequential`, and a plan for the memory of each
compiler    `torch.compile`'s activation_memory_budget (backend aot_eager: the same kernels), and likewise
vocabulary  `fit` at 15%, with 32,000 words

Memory is the allocator's peak beyond the weights. Time is one thread's CPU time: the median over the
rounds of its ratio to the plain step's. Exits with 1 if a target is missed.
"""

import argparse
import copy
import functools
import os
import statistics
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import torchtailor as tt
from support.allocator import storage_bytes, transient_peak
from support.zoo import hf_model


class Contest:
    def __init__(self, vocabulary):
        sizes = {
            "hidden_size": 256,
            "num_hidden_layers": 8,
            "num_attention_heads": 4,
            "intermediate_size": 688,
        }
        self.model = hf_model("AutoModelForCausalLM", "llama", vocab_size=vocabulary, **sizes).train()
        ids = torch.randint(vocabulary, (4, 512))
        self.batch = {"input_ids": ids, "labels": ids, "use_cache": False}
        self.resident = storage_bytes([*self.model.parameters(), *self.model.buffers(), ids])
        self.models, self.peaks, self.limits = {}, {}, {}
        self.enter("plain", self.model)

    def step(self, model):
        model(**self.batch).loss.backward()
        model.zero_grad()

    def enter(self, name, model):
        self.models[name], self.peaks[name] = model, transient_peak(lambda: self.step(model))

    def plan(self, name, verb, nbytes, limit, **options):
        """`limit` is the time ratio to keep, or the name of the peer to keep up with."""
        plan = verb(self.model, (), self.batch, train=True, budget=int(self.resident + nbytes), **options)
        self.enter(name, plan.apply(self.model))
        self.limits[name] = nbytes, limit

    def against(self, name, model):
        self.enter(name, model)
        self.plan(f"torchtailor, memory of {name}", tt.checkpoint, self.peaks[name], name)

    def ratios(self, rounds):
        seconds = {name: [] for name in self.models}
        for _ in range(rounds):
            for name, model in self.models.items():
                start = time.process_time()
                self.step(model)
                seconds[name].append(time.process_time() - start)
        plain = seconds["plain"]
        return {
            name: statistics.median(a / b for a, b in zip(own, plain, strict=True))
            for name, own in seconds.items()
        }


class InSegments(nn.Module):
    """Stands in for the list of layers."""

    def __init__(self, layers, segments):
        super().__init__()
        self.layers, self.segments = layers, segments

    def forward(self, hidden, **kwargs):
        calls = [lambda x, layer=layer: layer(x, **kwargs) for layer in self.layers]
        return checkpoint_sequential(calls, self.segments, hidden, use_reentrant=False)


def targets(contest):
    for share, limit in ((0.5, 1.10), (0.25, 1.30)):
        contest.plan(f"torchtailor, {share:.0%}", tt.checkpoint, share * contest.peaks["plain"], limit)


def peers(contest):
    model = copy.deepcopy(contest.model)
    model.gradient_checkpointing_enable()
    contest.against("gradient_checkpointing", model)
    for segments in (2, 4):
        model = copy.deepcopy(contest.model)
        model.model.layers = nn.ModuleList([InSegments(model.model.layers, segments)])
        contest.against(f"checkpoint_sequential({segments})", model)


def compiler(contest):
    from torch._functorch import config

    for ratio in (0.5, 0.1):
        model = copy.deepcopy(contest.model)
        # A backend object of its own, so that the other ratio's graph is not reused.
        backend = functools.partial(torch._dynamo.lookup_backend("aot_eager"))
        for layer in model.model.layers:  # one graph serves them all
            layer.compile(backend=backend)
        with config.patch(activation_memory_budget=ratio):
            contest.step(model)
        contest.against(f"activation_memory_budget={ratio}", model)


def vocabulary(contest):
    contest.plan("torchtailor fit, 15%", tt.fit, 0.15 * contest.peaks["plain"], 1.4, loss_only=True)


def draw(path, shares, ratios):
    from plotly import graph_objects

    points = (graph_objects.Scatter(x=[shares[n]], y=[ratios[n]], name=n, mode="markers") for n in shares)
    figure = graph_objects.Figure(list(points)).update_traces(marker_size=12)
    figure.update_layout(
        xaxis_title="memory beyond the weights", xaxis_tickformat=".0%", yaxis_title="time ratio"
    )
    figure.write_html(path)


def main():
    parts = {part.__name__: part for part in (targets, peers, compiler, vocabulary)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--html", help="draw memory against time in this file")
    options = parser.parse_args()
    if "vocabulary" in options.parts and len(options.parts) > 1:
        parser.error("vocabulary has another model: run it by itself")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    contest = Contest(32_000 if "vocabulary" in options.parts else 512)
    for name in options.parts:
        parts[name](contest)
    ratios, missed = contest.ratios(options.rounds), False
    shares = {name: peak / contest.peaks["plain"] for name, peak in contest.peaks.items()}
    for name, share in shares.items():
        verdict = ""
        if name in contest.limits:
            nbytes, limit = contest.limits[name]
            is_met = contest.peaks[name] <= nbytes and ratios[name] <= (ratios.get(limit, limit))
            verdict, missed = "met" if is_met else "MISSED", missed or not is_met
        print(f"{name:54} {share:6.1%} of the memory  {ratios[name]:.2f}x the time  {verdict}")
    if options.html:
        draw(options.html, shares, ratios)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
