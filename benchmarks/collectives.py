"""Predicted times of collectives, against the nccl-tests of ai-dynamo/aiconfigurator.

python benchmarks/collectives.py nccl-collectives.csv
"""

import csv
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np

from torchtailor.hardware.catalogue import find_gpu
from torchtailor.hardware.links import collective_seconds, usual_network

# The last three have the B200's NVLink, and nothing was fitted to them.
GPUS = {"b300_sxm": "b200", "gb200": "b200", "gb300": "b200"}
LARGE = 2**24


def main(path):
    errors = defaultdict(list)
    for row in csv.DictReader(Path(path).read_text().splitlines()):
        system, ranks, nbytes = row["system"], int(row["gpus"]), int(row["bytes"])
        link = usual_network(find_gpu(GPUS.get(system, system))).among(range(ranks))
        kind = row["op"].replace("alltoall", "all_to_all").replace("_", "-")
        ratio = collective_seconds(kind, nbytes, ranks, link) / (float(row["time_us"]) * 1e-6)
        label = f"{system}, {'2' if ranks == 2 else '4 and 8'} GPUs" if system == "l40s" else system
        errors[label].append((nbytes, abs(ratio - 1)))
    print(f"{'system':24} rows  median  90th percentile  median from 16 MiB")
    for system, rows in errors.items():
        sizes, error = np.array(rows).T
        middle, high, large = np.median(error), np.percentile(error, 90), np.median(error[sizes >= LARGE])
        print(f"{system:24} {len(rows):4} {middle:7.1%} {high:16.1%} {large:19.1%}")


if __name__ == "__main__":
    main(sys.argv[1])
