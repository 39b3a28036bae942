"""Convolutional networks whose memory goes to one large image or volume."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn


def imported(name):
    """MONAI and PyTorch Geometric decorate with parts of TorchScript that the newest torch lacks."""
    with contextlib.ExitStack() as stack:
        for gone in (
            each for each in ("script", "interface", "script_if_tracing") if not hasattr(torch.jit, each)
        ):
            stack.enter_context(mock.patch.object(torch.jit, gone, lambda value: value, create=True))
        return pytest.importorskip(name)


def vae(widths=(128, 256, 512, 512), layers=2, groups=32):
    """By default, Stable Diffusion's."""
    return (
        imported("diffusers")
        .AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * len(widths),
            up_block_types=("UpDecoderBlock2D",) * len(widths),
            block_out_channels=widths,
            layers_per_block=layers,
            norm_num_groups=groups,
            sample_size=256,
        )
        .eval()
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def edsr(width=64, blocks=16):
    """Enlarges four times."""

    def conv(inputs=width, outputs=width):
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    body = Residual(*(Residual(conv(), nn.ReLU(inplace=True), conv()) for _ in range(blocks)), conv())
    up = [layer for _ in range(2) for layer in (conv(outputs=4 * width), nn.PixelShuffle(2))]
    return nn.Sequential(conv(inputs=3), body, *up, conv(outputs=3)).eval()


def vdsr(width=64, layers=20):
    """Sharpens an image that is enlarged already, so that every layer is as large as any other."""
    widths = [1, *[width] * (layers - 1), 1]
    convs = [nn.Conv2d(a, b, 3, padding=1) for a, b in zip(widths, widths[1:])]  # noqa: B905, RUF007
    return Residual(*[layer for conv in convs for layer in (conv, nn.ReLU(inplace=True))][:-1]).eval()


def monai_unet(widths=(16, 32, 64, 128, 256), classes=2, **options):
    nets = imported("monai.networks.nets")
    return nets.UNet(3, 1, classes, widths, (2,) * (len(widths) - 1), num_res_units=2, **options)


def monai_dynunet(widths=(32, 64, 128, 256, 320), classes=2, **options):
    strides = [1, *[2] * (len(widths) - 1)]
    nets = imported("monai.networks.nets")
    return nets.DynUNet(3, 1, classes, [3] * len(widths), strides, strides[1:], filters=widths, **options)
