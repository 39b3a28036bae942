"""Where a `Trainer` under accelerate's FSDP2 takes more memory than torch's defaults do."""

from typing import NamedTuple

import torch
from torch import nn

from torchtailor.profiling.step import Step
from torchtailor.profiling.trainer import TrainerStep


class FsdpSettings(NamedTuple):
    reduced: torch.dtype | None = None
    """The dtype in which gradients are sent, if not the weights' own."""
    whole: frozenset[nn.Parameter] = frozenset()
    defers_gradients: bool = False
    assumptions: tuple[str, ...] = ()


def prepared_as_trainer(step: Step) -> FsdpSettings:
    """Cast a trainer's weights, which must be a copy, as `Accelerator.prepare` would."""
    if not isinstance(step, TrainerStep):
        return FsdpSettings()
    weights = list(step.model.parameters())
    packed = [weight for weight in weights if type(weight).__name__ == "Params4bit"]
    whole = frozenset(weight for weight in packed if not weight.is_floating_point())
    is_cast = step.autocast is not None and not packed
    narrow = [w for w in weights if is_cast and w.requires_grad and w.dtype != torch.float32]
    for weight in narrow:
        weight.data = weight.data.float()
    syncs_each = step.trainer.accelerator.gradient_state.plugin_kwargs.get("sync_each_batch", False)
    defers = step.accumulate > 1 and not syncs_each
    notes = {
        "accelerate keeps the trained weights in float32 under FSDP with mixed precision.": narrow,
        "accelerate leaves 4-bit weights whole, unless bnb_4bit_quant_storage is a float dtype.": whole,
        "The trainer keeps whole gradients while it accumulates. To shard them, set sync_each_batch in "
        "accelerator_config's gradient_accumulation_kwargs.": defers,
    }
    return FsdpSettings(
        step.autocast, whole, defers, tuple(note for note, applies in notes.items() if applies)
    )
