"""A model with its inputs, ready for any verb."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import nn

from torchtailor.errors import InputError
from torchtailor.records.profile import ProfileRecord
from torchtailor.units import parse_dtype

Result = TypeVar("Result")
AnyProfile = TypeVar("AnyProfile", bound=ProfileRecord)


@dataclasses.dataclass
class SourcedStep:
    """A source fills in the model, and the inputs if it has them."""

    model: nn.Module
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The verbs' keywords: `train`, `optimizer`, `device`..."""
    job: Any = None
    """A function or a trainer, if the step is not the model's call. `model` then holds its modules."""
    state: Any = None
    name: str = ""
    has_own_weights: bool = False
    """Whether the user's code or file gave the weights, which are otherwise random."""
    quantization: dict[str, Any] | None = None
    """The config's `quantization_config`."""
    adapter: dict[str, Any] | None = None
    """The `adapter_config.json` of an adapter that was named in place of the model."""
    variations: list[str] = dataclasses.field(default_factory=list)
    """How the options changed the named model, in a word or two each."""
    assumptions: list[str] = dataclasses.field(default_factory=list)
    """Ways in which this step may differ from the one that the user has in mind."""
    notes: list[str] = dataclasses.field(default_factory=list)
    """Defaults that the user may want to change."""

    @property
    def dtype(self) -> torch.dtype:
        """Of most of the model's floating-point weights."""
        elements: Counter[torch.dtype] = Counter()
        for parameter in self.model.parameters():
            if parameter.is_floating_point() and not nn.parameter.is_lazy(parameter):
                elements[parameter.dtype] += parameter.numel()
        return max(elements, key=elements.__getitem__, default=torch.float32)

    def cast(self, dtype: str | None) -> Self:
        """Convert the floating-point weights and inputs, if a dtype is named."""
        if dtype is not None:
            self.model.to(getattr(torch, dtype))
            self.args, self.kwargs = _cast((self.args, self.kwargs), getattr(torch, dtype))
        return self

    def run(self, verb: Callable[..., Result], **keywords: Any) -> Result:
        """Call `estimate`, `fit`... on this step."""
        options = {**self.options, **keywords}
        if self.job is None:
            return verb(self.model, self.args, self.kwargs, **options)
        if "state" not in inspect.signature(verb).parameters:
            raise InputError(
                f"{verb.__name__} takes one model, and {self.name} gives a function or a trainer."
            )
        return verb(self.job, self.args, self.kwargs, state=self.state, **options)

    def label(self, profile: AnyProfile) -> AnyProfile:
        """Add to a profile of this step what only its source knows."""
        model = f"{self.name} ({', '.join([parse_dtype(self.dtype), *self.variations])})"
        return dataclasses.replace(
            profile,
            step=dataclasses.replace(profile.step, model=model),
            assumptions=(*self.assumptions, *profile.assumptions),
        )


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, torch.Tensor) and value.is_floating_point():
        return value.detach().to(dtype).requires_grad_(value.requires_grad)
    if type(value) is dict:
        return {key: _cast(item, dtype) for key, item in value.items()}
    return type(value)(_cast(item, dtype) for item in value) if type(value) in (list, tuple) else value
