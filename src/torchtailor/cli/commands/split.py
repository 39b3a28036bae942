import contextlib
import dataclasses
from typing import Annotated

from typer import Option

import torchtailor
from torchtailor.cli.options import ModelOptions, Output
from torchtailor.cli.streams import tell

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
Export = Annotated[
    str | None,
    Option("--export", metavar="FOLDER", help="Write the parts as .onnx and .pt2 files, and manifest.json."),
]


def split(
    options: ModelOptions,
    output: Output,
    backend: Backend = None,
    unsupported: Unsupported = None,
    min_size: MinSize = 1,
    max_parts: MaxParts = None,
    export: Export = None,
) -> None:
    """Cut a model into parts for an accelerator and parts for the CPU."""
    from torchtailor.passes.split.deploy import former_files
    from torchtailor.passes.split.support import as_op

    if export is not None:
        former_files(export)  # Fail before the work, not after it.
    with options.step(real=export is not None) as step:
        with contextlib.suppress(NotImplementedError):  # An exported model has its mode built in.
            step.model.eval()
        limits = {"min_size": min_size, "max_parts": max_parts}
        # A name like "norm" may be a module's as well as an op's.
        names, modules = unsupported or [], dict(step.model.named_modules())
        exclude = [*map(as_op, names), *filter(modules.__contains__, names)]
        plan = step.run(torchtailor.split, backend=backend, exclude=exclude, **limits)
        if export is not None:
            plan.export(step.model, export)
            tell(f"Wrote the parts and their manifest to {export}.")
            if not step.has_own_weights:
                tell(
                    "Warning: their weights are random, since a model that is given by name is built without "
                    "its checkpoint. To deploy it, give a function that loads it, like model.py:build."
                )
    output.emit(dataclasses.replace(plan, before=step.label(plan.before), after=step.label(plan.after)))
