"""Figures for a local GPU: its entry in the catalogue, or else its closest relative's, scaled."""

import dataclasses
import re
from typing import Any

import torch

from torchtailor.hardware.catalogue import CATALOGUE, find_gpu, is_for_desktops, is_geforce
from torchtailor.hardware.fabrics import FASTEST_PCIE
from torchtailor.hardware.specification import Specification, float32_lanes

SCALED = "scaled from"
"""How the `source` of such figures begins, until the GPU is calibrated."""

# The compute capability that brought matrix units for each precision.
_SINCE = {"float16": (7, 0), "int8": (7, 5), "tf32": (8, 0), "bfloat16": (8, 0), "float8_e4m3fn": (8, 9)}
# A GeForce accumulates these in float32 at half the rate of the same chip on a professional card.
_HALVED_ON_GEFORCE = ("tf32", "float16", "bfloat16", "float8_e4m3fn")
# These run their chips' matrix units below the usual rate, and so stand only for parts of themselves.
_THROTTLED = re.compile(r"\b(a10g|h20)\b")


def listed_gpu(card: Any) -> Specification | None:
    """Return the catalogue's entry for a card from `torch.cuda.get_device_properties`, if it has one."""
    # A partition keeps the whole GPU's name, and a GeForce's name leaves out the size and kind of its memory.
    entry = find_gpu(f"{card.name} {round(card.total_memory / 2**31) * 2}gb") or find_gpu(card.name)
    if entry is None or card.multi_processor_count < entry.multiprocessors:
        return None
    has_other_memory = abs((_bandwidth(card) or entry.bandwidth) / entry.bandwidth - 1) > 0.03
    return None if is_geforce(card.name) and has_other_memory else entry


def unlisted_gpu(card: Any) -> Specification:
    """Scale the closest listed GPU to a card from `torch.cuda.get_device_properties`."""
    relative = min(CATALOGUE.values(), key=lambda gpu: _distance(card, gpu))
    scaled = relative.scaled(card.multi_processor_count, 1e3 * getattr(card, "clock_rate", 0))
    # ROCm gives the memory's clock without the transfers in each cycle, which differ with the kind of memory.
    reported = _bandwidth(card) if relative.vendor == "nvidia" else 0
    return dataclasses.replace(
        scaled,
        name=card.name,
        peaks=tuple(_peaks(card, scaled)),
        bandwidth=reported or relative.bandwidth * scaled.multiprocessors / relative.multiprocessors,
        source=f"{SCALED} {relative.name}, uncalibrated",
    )


def _distance(card: Any, gpu: Specification) -> tuple[int, ...]:
    # ROCm numbers its architectures in the same fields: an MI300X is 9.4, and no Hopper.
    is_amd = bool(torch.version.hip or re.search(r"\b(AMD|Radeon|Instinct)\b", card.name))
    return (
        is_amd != (gpu.vendor == "amd"),
        _THROTTLED.findall(card.name.lower()) != _THROTTLED.findall(gpu.name),
        abs(gpu.capability[0] - card.major),
        abs(gpu.capability[1] - card.minor),
        is_geforce(gpu.name) != is_geforce(card.name),
        is_for_desktops(gpu.name) != is_for_desktops(card.name),
        ("laptop" in gpu.name) != ("Laptop" in card.name),
        _is_on_pcie(card) != (gpu.link_bandwidth <= FASTEST_PCIE),
        abs(gpu.multiprocessors - card.multi_processor_count),
    )


def _is_on_pcie(card: Any) -> bool:
    """Return whether a GPU is a PCIe card, and not an SXM module.

    Before Hopper, a module's name says SXM. Since then it is the card that is marked.
    """
    return bool(re.search(r"(?i)pcie|\bnvl\b", card.name) or (card.major < 9 and "SXM" not in card.name))


def _peaks(card: Any, relative: Specification) -> list[tuple[str, float]]:
    """The relative's peaks if it had the card's kind of multiprocessor."""
    if relative.vendor != "nvidia":
        return list(relative.peaks)
    capability = (card.major, card.minor)
    factors = dict.fromkeys(_HALVED_ON_GEFORCE, 2.0 ** (is_geforce(relative.name) - is_geforce(card.name)))
    factors["float32"] = float32_lanes(capability) / float32_lanes(relative.capability)
    units = (0, 0) if "GTX" in card.name else capability  # the GTX 16 series is Turing without tensor cores
    return [
        (precision, peak * factors.get(precision, 1.0))
        for precision, peak in relative.peaks
        if units >= _SINCE.get(precision, (0, 0))
    ]


def _bandwidth(card: Any) -> float:
    """Two transfers a cycle, over the whole bus. 0 if the driver does not tell."""
    return 2e3 * getattr(card, "memory_clock_rate", 0) * getattr(card, "memory_bus_width", 0) / 8
