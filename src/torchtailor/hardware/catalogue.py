"""The GPUs that are known by name."""

import difflib
import re

from torchtailor.errors import InputError
from torchtailor.hardware.specification import Specification

_SHEETS = "datasheet, via stas00/ml-engineering"
_PAPER = "NVIDIA's architecture whitepaper"
_PRECISIONS = ("float64", "float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", "int8")

# GiB as CUDA reports it; dense TFLOP/s for `_PRECISIONS`, with float32 accumulation (0: no such units);
# memory GB/s; compute capability; multiprocessors; L2 MiB; link GB/s one way; source.
_TABLE = {
    "a100": (79.25, (19.5, 19.5, 156, 312, 312, 0, 624), 2039, (8, 0), 108, 40, 300, _SHEETS),
    "a100-40gb": (39.49, (19.5, 19.5, 156, 312, 312, 0, 624), 1555, (8, 0), 108, 40, 300, _SHEETS),
    "h100": (79.18, (67, 67, 494.5, 989, 989, 1979, 1979), 3350, (9, 0), 132, 50, 450, _SHEETS),
    "h100-pcie": (79.18, (51, 51, 378, 756, 756, 1513, 1513), 2000, (9, 0), 114, 50, 63, _PAPER),
    "h200": (139.8, (67, 67, 494.5, 989, 989, 1979, 1979), 4800, (9, 0), 132, 60, 450, _SHEETS),
    "b200": (178.35, (40, 80, 1125, 2250, 2250, 4500, 4500), 7700, (10, 0), 148, 126, 900, _SHEETS),
    "l4": (22.03, (0.47, 30.3, 60, 121, 121, 242, 242), 300, (8, 9), 58, 48, 31, _SHEETS),
    "l40s": (44.39, (1.4, 91.6, 183, 362, 362, 733, 733), 864, (8, 9), 142, 96, 31, _SHEETS),
    "t4": (14.56, (0.25, 8.1, 0, 65, 0, 0, 130), 320, (7, 5), 40, 4, 16, _SHEETS),
    "v100": (31.73, (7.8, 15.7, 0, 125, 0, 0, 0), 900, (7, 0), 80, 6, 150, _PAPER),
    "v100-16gb": (15.77, (7.8, 15.7, 0, 125, 0, 0, 0), 900, (7, 0), 80, 6, 150, _PAPER),
    "rtx3090": (23.56, (0.56, 35.6, 35.6, 71, 71, 0, 284), 936, (8, 6), 82, 6, 31, _PAPER),
    "rtx4090": (23.52, (1.3, 82.6, 82.6, 165.2, 165.2, 330, 661), 1008, (8, 9), 128, 72, 31, _SHEETS),
    "rtx5090": (31.36, (1.6, 104.8, 104.8, 209.5, 209.5, 419, 838), 1792, (12, 0), 170, 96, 63, _PAPER),
}

CATALOGUE = {
    name: Specification(
        name=name,
        backend="cuda",
        memory=int(gib * 1024) * 2**20,
        peaks=tuple((kind, peak * 1e12) for kind, peak in zip(_PRECISIONS, peaks, strict=True) if peak),
        bandwidth=bandwidth * 1e9,
        capability=capability,
        multiprocessors=multiprocessors,
        cache=cache * 2**20,
        link_bandwidth=link * 1e9,
        source=source,
    )
    for name, (gib, peaks, bandwidth, capability, multiprocessors, cache, link, source) in _TABLE.items()
}

_ALIASES = {
    "a10080g": "a100",
    "a100pcie": "a100",
    "a100pcie80g": "a100",
    "a100pcie40g": "a100-40gb",
    "h10080g": "h100",
    "h100pcie80g": "h100-pcie",
    "h200141g": "h200",
    "b200180g": "b200",
    "b200192g": "b200",
    "l424g": "l4",
    "l40s48g": "l40s",
    "t416g": "t4",
    "v10032g": "v100",
    "v100pcie32g": "v100",
    "v100pcie16g": "v100-16gb",
    "309024g": "rtx3090",
    "409024g": "rtx4090",
    "509032g": "rtx5090",
}
_NOISE = re.compile(r"nvidia|geforce|tesla|rtx|tensor.?core|gpu|sxm(?:[2-6](?!\d))?|hbm[23]e?|[\W_]")


def _key(spelling: str) -> str:
    """`"NVIDIA A100-SXM4-40GB"` and `"a100_40g"` are both `"a10040g"`."""
    key = re.sub(r"gi?b", "g", _NOISE.sub("", spelling.lower()))
    return re.sub(r"(?<=\d00)(16|32|40|80)$", r"\1g", re.sub(r"(\d\dg)pcie$", r"pcie\1", key))


_NAMES = {_key(name): name for name in CATALOGUE} | _ALIASES


def find_gpu(spelling: str) -> Specification | None:
    return CATALOGUE.get(_NAMES.get(_key(spelling), ""))


def unknown_device(spelling: str) -> InputError:
    near = difflib.get_close_matches(_key(spelling), [*_NAMES, "cpu"], n=1)
    suggestion = f" Did you mean {_NAMES.get(near[0], near[0])!r}?" if near else ""
    return InputError(
        f"Unknown device {spelling!r}.{suggestion} The known ones are cpu, {', '.join(CATALOGUE)}. "
        "Describe another with torchtailor.Device or in a device file."
    )
