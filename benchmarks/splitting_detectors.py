"""torchvision's detectors with their networks on ONNX Runtime, beside plain PyTorch.

    python benchmarks/splitting_detectors.py [NAME...]

One image of 320 x 320, random weights. Times are CPU time on one thread, the least of five interleaved calls.
Exits 1 if the detections differ, or if a split is slower.
"""

import sys
import time
from pathlib import Path

import torch

import torchtailor as tt

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.detectors import detector, same_detections

NAMES = ("ssdlite320_mobilenet_v3_large", "retinanet_resnet50_fpn")


def seconds(model, images):
    start = time.process_time()
    model(images)
    return time.process_time() - start


@torch.no_grad()
def compare(name):
    model, images = detector(name)
    start = time.process_time()
    plan = tt.split(model, (images,), backend="onnxruntime")
    split = plan.apply(model)
    prepared = time.process_time() - start
    expected = model(images)
    is_same = same_detections(split(images), expected)
    rounds = [(seconds(model, images), seconds(split, images)) for _ in range(5)]
    plain, offloaded = map(min, zip(*rounds, strict=True))
    print(
        f"{name}: pieces {[piece.module for piece in plan.pieces]}, {len(plan.parts)} parts, "
        f"{len(expected[0]['boxes'])} detections {'the same' if is_same else 'DIFFER'}, "
        f"{offloaded * 1e3:.0f} ms against {plain * 1e3:.0f} ms ({offloaded / plain:.2f}x), "
        f"{prepared:.0f} s to plan and apply",
        *(f"  {op.op} ({op.module}): {op.reason}" for op in plan.left_behind),
        sep="\n",
        flush=True,
    )
    return is_same and offloaded < plain


if __name__ == "__main__":
    torch.set_num_threads(1)
    verdicts = [compare(name) for name in sys.argv[1:] or NAMES]
    raise SystemExit(not all(verdicts))
