"""The bytes of values and of modules."""

from typing import Any

from torch import nn

from torchtailor.errors import InputError
from torchtailor.trace.nesting import tensors_inside


def activation_size(value: Any) -> int:
    """The bytes of the elements of a tensor, or of the tensors in nested containers. Each counts once."""
    return sum(
        {id(tensor): tensor.numel() * tensor.element_size() for tensor in tensors_inside(value)}.values()
    )


def parameter_size(module: nn.Module) -> int:
    """The bytes of a module's parameters. A shared one counts once."""
    if not isinstance(module, nn.Module):
        raise InputError(f"parameter_size needs a torch.nn.Module, not {type(module).__name__}.")
    return activation_size(list(module.parameters()))
