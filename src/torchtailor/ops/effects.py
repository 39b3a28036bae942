"""Whether a call of an op writes to its arguments or draws random numbers."""

from collections.abc import Mapping
from typing import Any

import torch

from torchtailor._torch.schema import Op, op_name, parameters

_STATISTICS = ("running_mean", "running_var")
_UPDATES_STATISTICS = ("training", "use_input_stats")
_NOISE_SWITCHES = ("train", "training", "dropout_p", "dropout")


def written_arguments(op: Op, values: Mapping[str, Any]) -> list[str]:
    """Their names, with those that the schemas of batch and instance norm leave out."""
    names = [parameter.name for parameter in parameters(op) if parameter.written]
    only_reads = "backward" in op_name(op) or "no_training" in op_name(op)
    if not only_reads and all(values.get(flag) is not False for flag in _UPDATES_STATISTICS):
        names += [name for name in _STATISTICS if values.get(name) is not None]
    return names


def draws_numbers(op: Op, values: Mapping[str, Any]) -> bool:
    switches = (*_NOISE_SWITCHES, "p") if "dropout" in op_name(op) else _NOISE_SWITCHES
    is_off = any(isinstance(values.get(name), (int, float)) and not values[name] for name in switches)
    return torch.Tag.nondeterministic_seeded in op.tags and not is_off
