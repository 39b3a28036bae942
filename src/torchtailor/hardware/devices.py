"""The hardware to predict for."""

import dataclasses
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from torchtailor.errors import InputError
from torchtailor.hardware.catalogue import CATALOGUE, find_gpu, unknown_device
from torchtailor.hardware.local import local_cpu, local_gpu
from torchtailor.hardware.specification import Specification, precision_name
from torchtailor.records.files import Format, read_json
from torchtailor.units import format_bytes, parse_bytes, parse_dtype, suggestion

_FORMAT = Format("device")
_LOCAL = re.compile(r"(cpu|meta|cuda)(?::(\d{1,3}))?")


class Device(Specification):
    """Hardware that torchtailor does not know by name.

    Args:
        name: What reports call it.
        memory: Bytes, or a size like `"48GiB"`.
        flops: Peak dense FLOP/s of matrix products by dtype; `"tf32"` is a key too.
        bandwidth: Peak bytes per second of its memory.
        like: The device that supplies all else. By default the one called `name`, if any, or the H100.
    """

    def __init__(
        self,
        name: str,
        memory: int | float | str | None = None,
        flops: Mapping[Any, float] | None = None,
        bandwidth: float | None = None,
        like: "str | Specification | None" = None,
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"A device needs a name, not {name!r}.")
        base = (_named(name) or CATALOGUE["h100"]) if like is None else _specification(like)
        given: dict[str, Any] = {}
        if memory is not None:
            given["memory"] = parse_bytes(memory, "memory size")
        if flops is not None:
            given |= _arithmetic_figures(_peaks(flops), base)
        if bandwidth is not None:
            given["bandwidth"] = _rate(bandwidth, "bandwidth", "bytes")
        if given or name != base.name:
            given["source"] = f"the user's, and the rest as {base.name}"
        figures = {field.name: getattr(base, field.name) for field in dataclasses.fields(base)}
        super().__init__(**{**figures, **given, "name": name})

    def in_training(self) -> "Device":
        """Return this device as it runs under a long load. Its memory keeps its speed."""
        same = Specification(**{field.name: getattr(self, field.name) for field in dataclasses.fields(self)})
        sustained, clock = self.sustained * self.throttle, self.clock * self.throttle
        return Device(
            self.name, like=dataclasses.replace(same, sustained=sustained, clock=clock, throttle=1.0)
        )

    def __repr__(self) -> str:
        return f"<Device {self.name!r}, {format_bytes(self.memory)}>"


DeviceLike = str | Device | torch.device | Path | None


def resolve_device(spec: DeviceLike, where: torch.device) -> Device:
    """The device that `spec` names. `None` is `where`, the model's own device, and the CPU for `meta`."""
    found = _specification(where if spec is None else spec)
    return found if isinstance(found, Device) else Device(found.name, like=found)


def _specification(spec: object) -> Specification:
    if isinstance(spec, Specification):
        return spec
    if isinstance(spec, str | torch.device) and (found := _named(str(spec))):
        return found
    if isinstance(spec, os.PathLike) or (isinstance(spec, str) and _is_path(spec)):
        return _load(spec)
    if isinstance(spec, str | torch.device):
        raise _other_accelerator(spec) or unknown_device(str(spec))
    raise InputError(f"A device is a name like 'h100', a torchtailor.Device or a file, not {spec!r:.80}.")


def _other_accelerator(spec: str | torch.device) -> InputError | None:
    """The error for a kind of device that torch knows and we do not, such as `mps` or `xpu`."""
    try:
        kind = torch.device(spec.strip().lower() if isinstance(spec, str) else spec).type
    except (RuntimeError, ValueError):
        return None
    if kind in ("cpu", "meta", "cuda"):  # with an index that no machine has
        return None
    return InputError(
        f"torchtailor does not support {kind}: it knows the kernels and the memory of CPUs and of CUDA and "
        f'ROCm GPUs. Estimate with device="cpu" (--device cpu), or a GPU\'s name like "h100": parameters and '
        f"MACs are the same on {kind}, while memory and time differ. To measure, move the model to the CPU."
    )


def _named(name: str) -> Specification | None:
    if local := _LOCAL.fullmatch(name.strip().lower()):
        return local_gpu(int(local[2]) if local[2] else None) if local[1] == "cuda" else local_cpu()
    return None if _is_path(name) else find_gpu(name)


def _is_path(text: str) -> bool:
    return text.lower().endswith(".json") or os.sep in text or "/" in text


@dataclass(frozen=True)
class _DeviceFile:
    name: str
    memory: Any = None
    flops: dict[str, float] | None = None
    bandwidth: float | None = None
    like: str | None = None


def _load(path: str | os.PathLike[str]) -> Device:
    document = read_json(path)
    file = _FORMAT.parse(_DeviceFile, document, path)
    try:
        # A misspelt figure would silently be that of `like`.
        if unknown := sorted(document.keys() - {"kind", "version", *vars(file)}):
            raise InputError(f"A device has no {unknown[0]!r}.{suggestion(unknown[0], vars(file))}")
        if file.like is not None and _is_path(file.like):
            raise InputError('"like" must name a device, not a file.')
        return Device(file.name, file.memory, file.flops, file.bandwidth, file.like)
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def _peaks(flops: object) -> dict[str, float]:
    if not isinstance(flops, Mapping):
        raise InputError(f"flops maps dtypes to FLOP/s, like {{torch.bfloat16: 989e12}}; got {flops!r:.80}.")
    return {_precision(key): _rate(peak, f"flops of {key}", "FLOPs") for key, peak in flops.items()}


def _precision(key: object) -> str:
    if isinstance(key, torch.dtype):
        return precision_name(key)
    return "tf32" if str(key).lower() in ("tf32", "tfloat32") else parse_dtype(key)


def _rate(rate: object, what: str, unit: str) -> float:
    if isinstance(rate, bool) or not isinstance(rate, numbers.Real) or not 1 <= float(rate) < 1e100:
        raise InputError(f"A device's {what} is a positive number of {unit} per second, not {rate!r:.80}.")
    return float(rate)


def _arithmetic_figures(peaks: dict[str, float], base: Specification) -> dict[str, Any]:
    """The work around the matrix units follows float32's rate, or else keeps up with the faster units."""
    ratios = {precision: peak / base.peak(precision) for precision, peak in peaks.items()}
    known = [ratio for precision, ratio in ratios.items() if base.has_units(precision)]
    speedup = ratios.get("float32", max([1.0, *known]))
    return {"peaks": tuple((dict(base.peaks) | peaks).items()), "clock": base.clock * speedup}
