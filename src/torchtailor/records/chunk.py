"""Which parts of a model run in pieces."""

from dataclasses import dataclass

from torchtailor.records.budget import Terms
from torchtailor.records.plan import PlanRecord


@dataclass(frozen=True, slots=True)
class Place:
    """Where a region lies in a graph, as positions among its steps once the earlier regions are loops."""

    first: int
    last: int
    seed: int
    """The op that is cut first. The cut spreads from it."""
    factor: int
    """Which of that op's factors."""
    part: tuple[int, int, int]
    """The factor as outer x cut x inner."""


@dataclass(frozen=True, slots=True)
class Region:
    """Ops that run as one loop."""

    place: Place
    step: int
    """The length of a piece along the cut; the last may be shorter."""
    modules: tuple[str, ...]
    """Those that the ops belong to, in order, named from the rewritten module."""
    ops: int
    shape: tuple[int, ...]
    """Of the largest tensor that no longer exists whole."""
    dimension: int
    """Which of its dimensions is cut."""
    saving: int
    """By how many bytes the loop lowers these ops' peak; in training, the large tensors that it avoids."""
    inner: tuple["Region", ...] = ()
    """Loops inside each piece."""

    @property
    def size(self) -> int:
        return self.place.part[1]

    @property
    def pieces(self) -> int:
        return -(-self.size // self.step)


@dataclass(frozen=True, slots=True)
class Tiles:
    """The ops of a graph that run in spatial tiles. Nothing in it binds them to the planned sizes."""

    wiring: str
    """A digest of the graph's ops, without their sizes."""
    cuts: tuple[tuple[int, int, int], ...]
    """For each op its position, and the dimension that is cut: of its result, or else of its input, or -1."""
    kept: tuple[int, ...]
    """The ops whose results are kept whole although they could be computed again."""
    regions: tuple[Region, ...]
    """The sweeps over the tiles, in order. A place's `seed` and `last` make the first and last result."""
    orders: tuple[tuple[int, tuple[int, ...]], ...] = ()
    """For each op whose result a sweep reads or makes: its position, and its dimensions' order in memory."""


@dataclass(frozen=True, slots=True)
class Recipe:
    """How one kind of call of a module runs."""

    call: str
    """A digest of its arguments' structure and shapes."""
    input_bytes: int
    allowance: int
    """The bytes that it may add to those alive when it starts. In training, the bytes of one piece."""
    graph: str | None
    """A digest of the graph that stands in for `forward`; `None` to leave this call alone."""
    threshold: int = 0
    """In training, the bytes from which a tensor is worth cutting."""
    uncut: int = 0
    """In training, the bytes of such tensors that stay whole."""
    piece: int = 0
    """In training, the bytes that a piece really takes; the least of the regions'."""
    opaque: tuple[str, ...] = ()
    """Submodules that the graph calls, so that their own Python runs."""
    regions: tuple[Region, ...] = ()
    listing: tuple[str, ...] = ()
    """The loops written out, for reading only."""
    tiles: Tiles | None = None
    """They come first: `regions` lie in the graph in which each sweep is one step."""


@dataclass(frozen=True, slots=True)
class Rewrite:
    """A recipe, and the modules that follow it."""

    modules: tuple[str, ...]
    recipe: Recipe


@dataclass(frozen=True, repr=False)
class ChunkRecord(PlanRecord):
    """The data of a chunk plan."""

    terms: Terms
    needed: int
    """The smallest budget that the plan keeps: the estimated peak, and room for its errors."""
    loss_only: bool
    rewrites: tuple[Rewrite, ...]
