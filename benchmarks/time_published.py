"""Predicted step times against published ones: a table of timm's, or GPT-2 on an A100. Needs no GPU.

python benchmarks/time_published.py [TABLE.csv --device rtx4090] [--fast-norm] [--every N] [--jobs N]

A table is one of `results/benchmark-*-amp-nchw-*.csv` in huggingface/pytorch-image-models. The time
model's constants were adjusted on half of the architecture families only, so the halves are reported apart.
"""

import argparse
import csv
import functools
import multiprocessing
import statistics
import sys
import warnings
import zlib
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional

import torchtailor as tt
from torchtailor.sources.weightless import construct, drop_weights

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.gpu_zoo import PublishedGpt2

A100_TOKENS_PER_SECOND = 91_901


class Row(NamedTuple):
    model: str
    train: bool
    size: int
    batch: int
    million_parameters: float
    seconds: float


def read_table(path):
    with path.open(newline="") as file:
        for cells in csv.DictReader(file):
            kind = "train" if "train_step_time" in cells else "infer"
            size, batch = int(cells[f"{kind}_img_size"]), int(cells[f"{kind}_batch_size"])
            seconds = float(cells[f"{kind}_step_time"]) / 1e3
            yield Row(cells["model"], kind == "train", size, batch, float(cells["param_count"]), seconds)


def was_fitted(model):
    """A family is the file of timm that defines the model."""
    import timm

    family = timm.models.model_entrypoint(model).__module__.rpartition(".")[2]
    return zlib.crc32(family.encode()) % 2 == 0


def build(row, fast_norm):
    """As timm's benchmark.py does. The training table is older than fused attention."""
    import timm

    timm.layers.set_fused_attn(not row.train)
    timm.layers.set_fast_norm(fast_norm)
    model = construct(lambda: timm.create_model(row.model))
    drop_weights(model)
    if row.train:
        return model
    with torch.device("meta"):
        return timm.utils.reparameterize_model(model.eval().to("meta"), inplace=True)


def classification_loss(output):
    logits = output[0] if isinstance(output, tuple) else output
    return functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.int64))


def predict(row, device, fast_norm):
    """Seconds, or the reason why the row cannot be compared."""
    warnings.simplefilter("ignore")
    sgd = functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True)
    training = {"train": True, "loss": classification_loss, "optimizer": sgd} if row.train else {}
    try:
        model = build(row, fast_norm)
        images = torch.empty(row.batch, 3, row.size, row.size, device="meta")
        profile = tt.estimate(model, images, autocast=torch.float16, device=device, **training)
    except Exception as error:
        return f"{type(error).__name__}: {error!s:.150}"
    if abs(profile.params / 1e6 - row.million_parameters) > 0.02 * row.million_parameters + 0.01:
        return f"it has {profile.params:,} parameters in this release of timm"
    return profile.seconds.total


def summarise(label, ratios):
    if len(ratios) > 1:
        errors = [abs(ratio - 1) for ratio in ratios]
        tail = statistics.quantiles(errors, n=10, method="inclusive")[-1]
        print(
            f"{label:22} {len(ratios):4} rows: median error {statistics.median(errors):.1%}, "
            f"90th percentile {tail:.1%}, median ratio {statistics.median(ratios):.2f}"
        )


def compare_table(options):
    rows = list(read_table(options.table))[:: options.every]
    ratios = {True: [], False: []}
    predictor = functools.partial(predict, device=options.device, fast_norm=options.fast_norm)
    with multiprocessing.Pool(options.jobs) as pool:
        for row, seconds in zip(rows, pool.imap(predictor, rows), strict=True):
            if isinstance(seconds, str):
                print(f"{row.model:45} skipped: {seconds}", flush=True)
                continue
            ratio = seconds / row.seconds
            ratios[was_fitted(row.model)].append(ratio)
            print(f"{row.model:45} {row.size:4} {row.seconds * 1e3:8.1f} ms {ratio:5.2f}x", flush=True)
    summarise("families held out", ratios[False])
    summarise("families fitted to", ratios[True])
    summarise("all", ratios[False] + ratios[True])


def compare_a100():
    with torch.device("meta"):
        model, ids = PublishedGpt2().bfloat16(), torch.zeros(8, 1024, dtype=torch.int64)
    adamw = functools.partial(torch.optim.AdamW, fused=True)
    profile = tt.estimate(model, (ids, ids), train=True, optimizer=adamw, device="a100")
    rate = ids.numel() / profile.seconds.total
    print(f"GPT-2 on an A100: {rate:,.0f} tokens/s, against {A100_TOKENS_PER_SECOND:,} published")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", nargs="?", type=Path)
    parser.add_argument("--device", default="rtx4090")
    parser.add_argument("--fast-norm", action="store_true", help="timm's option: norms in 16 bits")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth row")
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    if options.table:
        compare_table(options)
    else:
        compare_a100()


if __name__ == "__main__":
    main()
