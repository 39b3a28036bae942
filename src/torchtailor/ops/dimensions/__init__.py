"""How an op can run on pieces of its tensors. `cuts(call)` lists the ways; an op without a rule has none."""

from torchtailor.ops.dimensions import (  # noqa: F401 - importing them fills the table
    attention,
    indexing,
    losses,
    norms,
    pointwise,
    products,
    reductions,
    shapes,
    slicing,
    spatial,
    whole,
)
from torchtailor.ops.dimensions.axis import Axis, Combiner, combine
from torchtailor.ops.dimensions.cut import Cut, Factor, cuts, factors
from torchtailor.ops.dimensions.rule import DIMENSIONS

__all__ = ["DIMENSIONS", "Axis", "Combiner", "Cut", "Factor", "combine", "cuts", "factors"]
