"""How an op can run on pieces of its tensors. `cuts(call)` lists the ways; an op without a rule has none."""

from torchtailor.ops.dimensions.axis import Axis, Combiner, combine
from torchtailor.ops.dimensions.cut import Cut, Factor, cuts, factors, halo_factors

__all__ = ["Axis", "Combiner", "Cut", "Factor", "combine", "cuts", "factors", "halo_factors"]
