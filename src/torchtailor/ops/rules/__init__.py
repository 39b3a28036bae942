"""One rule for each op (arithmetic, time, dimensions and effects), in a file for each family of ops."""

from torchtailor.ops.rules import (  # noqa: F401 (importing them registers their rules)
    attention,
    bitsandbytes,
    collectives,
    convolution,
    defaults,
    factories,
    indexing,
    linalg,
    losses,
    matmul,
    movement,
    norms,
    optimizers,
    packed,
    pointwise,
    quantized,
    recurrent,
    reductions,
    spatial,
    views,
)
