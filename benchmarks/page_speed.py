"""How long the page of a Llama-3-70B training step takes to draw in headless Chromium.

    python benchmarks/page_speed.py

Beside it, the page of one linear layer, which is the cost of the charting library itself.
"""

import sys
import tempfile
from pathlib import Path

import torch
from estimate_speed import estimate, llama_3_70b

import torchtailor as tt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.browser import evaluate


def seconds_to_draw(profile):
    with tempfile.TemporaryDirectory() as folder:
        profile.html(page := Path(folder, "page.html"))
        return min(evaluate(page, "return performance.now()") for _ in range(3)) / 1e3


if __name__ == "__main__":
    large = seconds_to_draw(estimate(llama_3_70b()))
    small = seconds_to_draw(tt.estimate(torch.nn.Linear(4, 4), torch.ones(4)))
    print(f"Llama-3-70B {large:.2f} s (target 2), one layer {small:.2f} s, ratio {large / small:.2f}")
    sys.exit(large > 2)
