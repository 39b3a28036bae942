"""MACs and other FLOPs, a file per family of ops. docs/counting.md states the conventions."""

from torchtailor.ops.arithmetic import (  # noqa: F401 (they fill the table)
    attention,
    convolution,
    defaults,
    linalg,
    losses,
    matmul,
    movement,
    norms,
    optimizers,
    pointwise,
    quantized,
    recurrent,
    reductions,
    spatial,
)
