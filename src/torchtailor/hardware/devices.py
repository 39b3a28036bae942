"""The hardware to predict for."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path

import torch

from torchtailor.hardware.catalogue import CATALOGUE, find_gpu, unknown_device
from torchtailor.hardware.local import local_cpu, local_gpu
from torchtailor.hardware.specification import Precision, Specification, precision_name


class Device(Specification):
    def __init__(
        self,
        name: str,
        memory: int | None = None,
        flops: Mapping[Precision, float] | None = None,
        bandwidth: float | None = None,
        like: "str | Specification | None" = None,
    ) -> None:
        base = _specification(like) if like else find_gpu(name) or CATALOGUE["h100"]
        peaks = dict(base.peaks) | {precision_name(key): peak for key, peak in (flops or {}).items()}
        figures = {field.name: getattr(base, field.name) for field in dataclasses.fields(base)}
        figures |= {"name": name, "peaks": tuple(peaks.items())}
        figures |= {"memory": memory or base.memory, "bandwidth": bandwidth or base.bandwidth}
        super().__init__(**figures)


DeviceLike = str | Device | torch.device | Path | None


def resolve_device(spec: DeviceLike, where: torch.device) -> Device:
    """The device that `spec` names. `None` is `where`, the model's own device, and the CPU for `meta`."""
    if isinstance(spec, Device):
        return spec
    found = _specification(where if spec is None else spec)
    return Device(found.name, like=found)


def _specification(spec: str | Specification | torch.device | Path) -> Specification:
    if isinstance(spec, Specification):
        return spec
    text = str(spec).strip().lower()
    if re.fullmatch(r"(cpu|meta)(:\d+)?", text):
        return local_cpu()
    if match := re.fullmatch(r"cuda(?::(\d+))?", text):
        return local_gpu(int(match[1]) if match[1] else None)
    if gpu := find_gpu(text):
        return gpu
    raise unknown_device(str(spec))
