"""The GPUs that are known by name."""

import dataclasses
import difflib
import re

from torchtailor.errors import InputError
from torchtailor.hardware.specification import Specification

_PRECISIONS = ("float64", "float32", "tf32", "float16", "bfloat16", "float8_e4m3fn", "int8")
# A server's cores are slower than a desktop's.
_SERVER_OVERHEAD, _DESKTOP_OVERHEAD = 18e-6, 14e-6

_ENGINEERING = "NVIDIA, via ml-engineering"
_LIGHTNING = "NVIDIA, via Lightning"
_NEMO = "NVIDIA, via NeMo"
_TECHPOWERUP = "TechPowerUp's database"
_LAPTOP = "TechPowerUp; clock unchecked"
_PRESS = "press reports"
_UNCHECKED = "NVIDIA, unchecked"
_AMD = "AMD, via PyTorch"

# Dense TFLOP/s with float32 accumulation, in the order of `_PRECISIONS`; 0 where there are no such units.
_TERAFLOPS = {
    "a10": (0.49, 31.2, 62.5, 125, 125, 0, 250),
    "a10g": (0.55, 35, 35, 70, 70, 0, 140),
    "a40": (0.58, 37.4, 74.8, 149.7, 149.7, 0, 299.3),
    "a6000": (0.6, 38.7, 77.4, 154.8, 154.8, 0, 309.7),
    "a100": (19.5, 19.5, 156, 312, 312, 0, 624),
    "h20": (1, 39.5, 74, 148, 148, 296, 296),
    "h100": (67, 67, 494.5, 989, 989, 1979, 1979),
    "h100-pcie": (51.2, 51.2, 378, 756, 756, 1513, 1513),
    "h200": (67, 67, 494.5, 989, 989, 1979, 1979),
    "b200": (40, 80, 1125, 2250, 2250, 4500, 4500),
    "l4": (0.47, 30.3, 60, 121, 121, 242, 242),
    "l40s": (1.4, 91.6, 183, 362, 362, 733, 733),
    "mi300x": (163.4, 163.4, 653.7, 1307.4, 1307.4, 2614.9, 2614.9),
    "t4": (0.25, 8.1, 0, 65, 0, 0, 130),
    "v100": (7.8, 15.7, 0, 125, 0, 0, 0),
    "v100-pcie": (7, 14, 0, 112, 0, 0, 0),
    "rtx3090": (0.56, 35.6, 35.6, 71, 71, 0, 284),
    "rtx4090": (1.3, 82.6, 82.6, 165.2, 165.2, 330, 661),
    "rtx5090": (1.6, 104.8, 104.8, 209.5, 209.5, 419, 838),
    "rtx6000-ada": (1.4, 91.1, 182.1, 364.2, 364.2, 728.5, 728.5),
    "rtx-pro-6000": (2, 126, 251.9, 503.8, 503.8, 1007.6, 1007.6),
    "rtx-pro-6000-max-q": (1.7, 109.7, 219.5, 438.9, 438.9, 877.9, 877.9),
    "rtx-pro-6000-server": (1.9, 120, 240, 480, 480, 960, 960),
}

# GiB, GB/s, the shares of the peak bandwidth and FLOP/s that are reached, compute capability,
# multiprocessors, GHz under load, MiB of L2 cache, the link's GB/s, and the source of the peaks.
# fmt: off
_CHIPS = {
    "a10":       (22.05,  600,  0.80, 0.60, (8, 6),  72,  1.50, 6,   31,  _LIGHTNING),
    "a10g":      (22.05,  600,  0.80, 0.90, (8, 6),  80,  1.71, 6,   31,  _UNCHECKED),
    "a40":       (44.35,  696,  0.80, 0.75, (8, 6),  84,  1.74, 6,   31,  _LIGHTNING),
    "a6000":     (47.4,   768,  0.88, 0.75, (8, 6),  84,  1.80, 6,   31,  _LIGHTNING),
    "a100":      (79.25,  2039, 0.87, 0.87, (8, 0),  108, 1.41, 40,  300, _ENGINEERING),
    "h20":       (95.0,   4000, 0.88, 0.96, (9, 0),  78,  1.98, 60,  450, _PRESS),
    "h100":      (79.179, 3350, 0.88, 0.81, (9, 0),  132, 1.98, 50,  450, _ENGINEERING),
    "h100-pcie": (79.179, 2000, 0.88, 0.65, (9, 0),  114, 1.75, 50,  63,  _LIGHTNING),
    "h200":      (139.8,  4800, 0.87, 0.81, (9, 0),  132, 1.98, 60,  450, _ENGINEERING),
    "b200":      (178.35, 7700, 0.87, 0.78, (10, 0), 148, 1.96, 126, 900, _ENGINEERING),
    "l4":        (22.03,  300,  0.80, 0.55, (8, 9),  58,  1.80, 48,  31,  _LIGHTNING),
    "l40s":      (44.39,  864,  0.80, 0.65, (8, 9),  142, 2.52, 96,  31,  _UNCHECKED),
    "mi300x":    (191.98, 5300, 0.78, 0.49, (9, 4),  304, 2.10, 256, 448, _AMD),
    "t4":        (14.56,  320,  0.78, 0.45, (7, 5),  40,  1.40, 4,   16,  _LIGHTNING),
    "v100":      (31.73,  900,  0.90, 0.78, (7, 0),  80,  1.53, 6,   150, _LIGHTNING),
    "v100-pcie": (31.73,  900,  0.90, 0.78, (7, 0),  80,  1.38, 6,   16,  _LIGHTNING),
    "rtx3090":   (23.56,  936,  0.90, 0.97, (8, 6),  82,  1.70, 6,   31,  _LIGHTNING),
    "rtx4090":   (23.52,  1008, 0.94, 1.00, (8, 9),  128, 2.75, 72,  31,  _ENGINEERING),
    "rtx5090":   (31.36,  1792, 0.90, 1.00, (12, 0), 170, 2.65, 96,  63,  _TECHPOWERUP),

    "rtx6000-ada":         (47.4,  960,  0.88, 0.60, (8, 9),  142, 2.50, 96,  31, _TECHPOWERUP),
    "rtx-pro-6000":        (94.97, 1792, 0.85, 0.80, (12, 0), 188, 2.62, 128, 63, _NEMO),
    "rtx-pro-6000-max-q":  (94.97, 1792, 0.85, 0.65, (12, 0), 188, 2.00, 128, 63, _NEMO),
    "rtx-pro-6000-server": (94.97, 1597, 0.85, 0.85, (12, 0), 188, 2.43, 128, 63, _UNCHECKED),
}

# A GeForce is its series' largest card with fewer multiprocessors, at another clock.
# GB on the box, GB/s, multiprocessors, boost MHz, MiB of L2 cache, and the link's GB/s.
# Of two that share a name, the first is meant if no size is given.
_GEFORCE = {
    "rtx3050":          (8,  224,  20,  1777, 2,  16),
    "rtx3060":          (12, 360,  28,  1777, 3,  31),
    "rtx3060-8gb":      (8,  240,  28,  1777, 3,  31),
    "rtx3060ti":        (8,  448,  38,  1665, 4,  31),
    "rtx3070":          (8,  448,  46,  1725, 4,  31),
    "rtx3070ti":        (8,  608,  48,  1770, 4,  31),
    "rtx3080":          (10, 760,  68,  1710, 5,  31),
    "rtx3080-12gb":     (12, 912,  70,  1710, 6,  31),
    "rtx3080ti":        (12, 912,  80,  1665, 6,  31),
    "rtx3090ti":        (24, 1008, 84,  1860, 6,  31),
    "rtx4060":          (8,  272,  24,  2460, 24, 16),
    "rtx4060ti":        (8,  288,  34,  2535, 32, 16),
    "rtx4060ti-16gb":   (16, 288,  34,  2535, 32, 16),
    "rtx4070":          (12, 504,  46,  2475, 36, 31),
    "rtx4070-super":    (12, 504,  56,  2475, 48, 31),
    "rtx4070ti":        (12, 504,  60,  2610, 48, 31),
    "rtx4070ti-super":  (16, 672,  66,  2610, 48, 31),
    "rtx4080":          (16, 717,  76,  2505, 64, 31),
    "rtx4080-super":    (16, 736,  80,  2550, 64, 31),
    "rtx4090d":         (24, 1008, 114, 2520, 72, 31),
    "rtx5050":          (8,  320,  20,  2572, 24, 31),
    "rtx5060":          (8,  448,  30,  2497, 32, 31),
    "rtx5060ti":        (8,  448,  36,  2572, 32, 31),
    "rtx5060ti-16gb":   (16, 448,  36,  2572, 32, 31),
    "rtx5070":          (12, 672,  48,  2512, 48, 63),
    "rtx5070ti":        (16, 896,  70,  2452, 48, 63),
    "rtx5080":          (16, 960,  84,  2617, 64, 63),
    # A laptop's clock is that of the highest power limit that its maker may choose.
    "rtx3070-laptop":      (8,  448, 40, 1620, 4,  16),
    "rtx3070ti-laptop":    (8,  448, 46, 1485, 4,  16),
    "rtx3080-laptop":      (8,  448, 48, 1710, 4,  16),
    "rtx3080-laptop-16gb": (16, 448, 48, 1710, 4,  16),
    "rtx3080ti-laptop":    (16, 512, 58, 1590, 4,  16),
    "rtx4060-laptop":      (8,  256, 24, 2370, 32, 16),
    "rtx4070-laptop":      (8,  256, 36, 2175, 32, 16),
    "rtx4080-laptop":      (12, 432, 58, 2280, 48, 31),
    "rtx4090-laptop":      (16, 576, 76, 2040, 64, 31),
    "rtx5050-laptop":      (8,  384, 20, 2662, 32, 31),
    "rtx5060-laptop":      (8,  384, 26, 2497, 32, 31),
    "rtx5070-laptop":      (8,  384, 36, 2347, 32, 31),
    "rtx5070ti-laptop":    (12, 672, 46, 2220, 48, 31),
    "rtx5080-laptop":      (16, 896, 60, 2287, 64, 31),
    "rtx5090-laptop":      (24, 896, 82, 2160, 64, 31),
}
# fmt: on

# The share of their clock that these keep in training, which holds them at their power limit. The shares of
# the peak above are from short bursts of one product. For other GPUs we know of no such figures.
_THROTTLED = {"a100": 0.9, "h100": 0.84, "h200": 0.84, "b200": 0.82}

# The GiB that Linux's driver keeps of a GeForce's memory, by series.
_RESERVED = {"rtx30": 0.42, "rtx40": 0.42, "rtx50": 0.55}


def is_geforce(name: str) -> bool:
    """Whether a name, the catalogue's or the driver's, is that of a consumer's card."""
    return re.search(r"GeForce|^rtx[345]0[5-9]0", name) is not None


def is_for_desktops(name: str) -> bool:
    """Whether a name, the catalogue's or the driver's, is that of a GeForce or a workstation's card."""
    return re.search(r"(?i)geforce|quadro|rtx(?!.*server)|^a6000", name) is not None


def _bytes(gibibytes: float) -> int:
    return int(gibibytes * 1024) * 2**20


def _chip(name: str) -> Specification:
    memory, bandwidth, streaming, sustained, capability, cores, clock, cache, link, source = _CHIPS[name]
    peaks = zip(_PRECISIONS, _TERAFLOPS[name], strict=True)
    return Specification(
        name=name,
        backend="cuda",
        memory=_bytes(memory),
        peaks=tuple((precision, peak * 1e12) for precision, peak in peaks if peak),
        sustained=sustained,
        bandwidth=bandwidth * 1e9,
        streaming=streaming,
        capability=capability,
        multiprocessors=cores,
        clock=clock * 1e9,
        cache=cache * 2**20,
        link_bandwidth=link * 1e9,
        op_overhead=_DESKTOP_OVERHEAD if is_for_desktops(name) else _SERVER_OVERHEAD,
        source=source,
        vendor="amd" if source == _AMD else "nvidia",
        throttle=_THROTTLED.get(name, 1.0),
    )


def _geforce(name: str) -> Specification:
    gigabytes, bandwidth, cores, megahertz, cache, link = _GEFORCE[name]
    series = name[:5]
    return dataclasses.replace(
        _chip(f"{series}90").scaled(cores, megahertz * 1e6),
        name=name,
        memory=_bytes(gigabytes - _RESERVED[series]),
        bandwidth=bandwidth * 1e9,
        cache=cache * 2**20,
        link_bandwidth=link * 1e9,
        source=_LAPTOP if "laptop" in name else _TECHPOWERUP,
    )


_A100_40GB = dataclasses.replace(_chip("a100"), name="a100-40gb", memory=_bytes(39.49), bandwidth=1555e9)
_VARIANTS = (
    _A100_40GB,
    dataclasses.replace(_chip("a100"), name="a100-pcie", bandwidth=1935e9, link_bandwidth=31e9),
    dataclasses.replace(_A100_40GB, name="a100-pcie-40gb", link_bandwidth=31e9),
    dataclasses.replace(
        _chip("h20"), name="h20-141gb", memory=_bytes(139.8), bandwidth=4800e9, source=_UNCHECKED
    ),
    dataclasses.replace(_chip("v100"), name="v100-16gb", memory=_bytes(15.77)),
    dataclasses.replace(_chip("v100-pcie"), name="v100-pcie-16gb", memory=_bytes(15.77)),
    *map(_geforce, _GEFORCE),
)
CATALOGUE = {gpu.name: gpu for gpu in sorted((*map(_chip, _CHIPS), *_VARIANTS), key=lambda gpu: gpu.name)}
KNOWN_GPUS = "a GPU that `torchtailor devices` lists, such as h100, a100 or rtx4090"

_OTHER_SPELLINGS = {
    **{name: f"{name}-{figures[0]}gb" for name, figures in _GEFORCE.items() if not name.endswith("gb")},
    "a10": "a10-24gb a10-pcie",
    "a10g": "a10g-24gb",
    "a40": "a40-48gb a40-pcie",
    "a6000": "a6000-48gb",
    "a100": "a100-80gb",
    "a100-pcie": "a100-pcie-80gb",
    "b200": "b200-180gb b200-192gb",
    "h20": "h20-96gb",
    "h20-141gb": "h20-3e",
    "h100": "h100-80gb",
    "h100-pcie": "h100-pcie-80gb",
    "h200": "h200-141gb",
    "l4": "l4-24gb",
    "l40s": "l40s-48gb",
    "mi300x": "mi300x-192gb mi300x-oam mi300x-vf mi300x-hf",
    "rtx3090": "rtx3090-24gb",
    "rtx4090": "rtx4090-24gb",
    "rtx5090": "rtx5090-32gb",
    "rtx6000-ada": "rtx6000-ada-48gb a6000-ada",
    "rtx-pro-6000": "rtx-pro-6000-96gb rtx-6000-pro",
    "t4": "t4-16gb",
    "v100": "v100-32gb",
    "v100-pcie": "v100-pcie-32gb",
}
_NOISE = re.compile(
    r"nvidia|geforce|tesla|rtx|tensor.?core|amd|instinct|gpu|sxm(?:[2-6](?!\d))?|hbm[23]e?"
    r"|blackwell|workstation|edition|generation|[\W_]"
)
_SYNONYMS = {
    r"(?<=\d)(?<!^a10)g(i?b)?": "",  # the A10G is another card than the A10
    r"(?<=\d00)(\d\d)pcie$": r"pcie\1",
    "super": "s",
    "mobile|notebook": "laptop",
    r"^(\d{4}(?:ti)?)(\d+)laptop$": r"\1laptop\2",
}


def _key(spelling: str) -> str:
    """Reduce a name to what tells GPUs apart: `"NVIDIA A100-SXM4-40GB"` and `"a100_40g"` are `"a10040"`."""
    key = _NOISE.sub("", spelling.lower())
    for pattern, replacement in _SYNONYMS.items():
        key = re.sub(pattern, replacement, key)
    return key


_NAMES = {
    _key(spelling): name for name in CATALOGUE for spelling in (name, *_OTHER_SPELLINGS.get(name, "").split())
}


def find_gpu(spelling: str) -> Specification | None:
    return CATALOGUE.get(_NAMES.get(_key(spelling), ""))


def unknown_device(spelling: str) -> InputError:
    names = {**_NAMES, "cpu": "cpu", "cuda": "cuda"}
    near = difflib.get_close_matches(_key(spelling) or "cuda", names, n=3)
    choices = " or ".join(map(repr, dict.fromkeys(names[key] for key in near)))
    return InputError(
        f"Unknown device {spelling!r}.{choices and f' Did you mean {choices}?'} Choose cpu, cuda or "
        f"{KNOWN_GPUS}, or describe your own with torchtailor.Device or in a JSON file."
    )
