"""torchvision's detectors, with random weights that still find objects of distinct scores."""

import torch
import torchvision
from torch import nn


@torch.no_grad()
def detector(name, size=320):
    """Return the model in eval mode, and one image in a list."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        sizes = {} if name.startswith("ssd") else {"min_size": size, "max_size": 2 * size}
        model = torchvision.models.get_model(name, weights_backbone=None, **sizes).eval()
        images = [
            nn.functional.interpolate(torch.rand(1, 3, 20, 20), size, mode="bilinear")[0] for _ in range(2)
        ]
    if hasattr(model, "roi_heads"):
        model.roi_heads.score_thresh = 0.02  # of a softmax over 91 classes
    # As they are made, activations fade with depth, and every box gets the same score.
    layers = [module for module in model.modules() if isinstance(module, (nn.Conv2d, nn.Linear))]
    hooks = [layer.register_forward_hook(_rescale(set())) for layer in layers]
    model(images)
    for hook in hooks:
        hook.remove()
    return model, images[:1]


def _rescale(done):
    def hook(layer, args, output):
        if layer not in done and output.numel():
            done.add(layer)
            bias = 0 if layer.bias is None else layer.bias.view(-1, *[1] * (output.dim() - 2))
            layer.weight /= (output - bias).std() * 2
            return layer.forward(*args)
        return None

    return hook


def same_detections(found, expected):
    """Whether there are some, and each has its like. Those whose scores round alike may change places."""
    for mine, theirs in zip(found, expected, strict=True):
        if not len(theirs["boxes"]) or len(mine["boxes"]) != len(theirs["boxes"]):
            return False
        alike = (
            (torch.cdist(mine["boxes"], theirs["boxes"], p=float("inf")) < 0.01)
            & ((mine["scores"][:, None] - theirs["scores"]).abs() < 1e-4)
            & (mine["labels"][:, None] == theirs["labels"])
        )
        if not (alike.any(0).all() and alike.any(1).all()):
            return False
    return True
