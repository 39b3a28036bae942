import contextlib
import dataclasses
from typing import Annotated

from typer import Option

import torchtailor
from torchtailor.cli.options import ModelOptions, Output

Backend = Annotated[
    str | None,
    Option("--backend", metavar="NAME", help="onnxruntime, inductor, or a torch device such as cuda."),
]
Unsupported = Annotated[
    list[str] | None,
    Option(
        "--unsupported",
        metavar="OP",
        help="An op like aten.gelu, or a module's or node's name, to leave on the CPU. Repeatable.",
    ),
]
MinSize = Annotated[int, Option(min=1, metavar="N", help="Accelerator parts with fewer ops go to the CPU.")]
MaxParts = Annotated[
    int | None, Option(min=0, metavar="N", help="Keep only the N accelerator parts with the most work.")
]


def split(
    options: ModelOptions,
    output: Output,
    backend: Backend = None,
    unsupported: Unsupported = None,
    min_size: MinSize = 1,
    max_parts: MaxParts = None,
) -> None:
    """Cut a model into parts for an accelerator and parts for the CPU."""
    with options.step() as step:
        with contextlib.suppress(NotImplementedError):  # An exported model has its mode built in.
            step.model.eval()
        limits = {"min_size": min_size, "max_parts": max_parts}
        plan = step.run(
            torchtailor.split, backend=backend, exclude=list(map(_as_op, unsupported or ())), **limits
        )
    output.emit(dataclasses.replace(plan, before=step.label(plan.before), after=step.label(plan.after)))


def _as_op(name: str) -> str:
    """A bare `relu` is the op, though a graph names its first such node so too."""
    import torch

    return f"aten.{name}" if name.isidentifier() and callable(getattr(torch.ops.aten, name, None)) else name
