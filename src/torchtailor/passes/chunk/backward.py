"""A loop in training. It keeps only its inputs, and takes each piece's gradients before the next piece."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from torchtailor.errors import PlanError
from torchtailor.ops.dimensions import Axis
from torchtailor.passes.chunk.pieces import Pieces, Results, accumulator_dtype
from torchtailor.runtime import threads
from torchtailor.state.rng import RngState
from torchtailor.trace.folding import are_ghosts, counted, forget_values

Gradients = list[Tensor | None]


def is_recorded(wholes: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(whole.requires_grad for whole in wholes)


def run_loop(pieces: Pieces, *wholes: Tensor) -> Sequence[Tensor]:
    results: Sequence[Tensor] = _Loop.apply(pieces, *wholes) if is_recorded(wholes) else pieces.run(wholes)
    return results


class _Loop(torch.autograd.Function):
    """Backward computes each piece again, unless the loop ends in a loss: the gradients of a scalar are
    known up to a factor, so those are taken in forward."""

    @staticmethod
    def forward(ctx: Any, pieces: Pieces, *wholes: Tensor) -> tuple[Tensor, ...]:
        ctx.pieces, ctx.modes = pieces, _Modes(wholes, pieces.is_random)
        ctx.save_for_backward(*wholes)
        ctx.set_materialize_grads(False)
        ctx.loss = _loss_index(pieces, wholes, ctx.modes)
        results, sums = (
            Results(pieces, wholes, may_reuse=False),
            _Sums(pieces, wholes, ctx.needs_input_grad[1:]),
        )
        with ctx.modes.autocast():
            for start, stop, times in pieces.turns(wholes):
                with counted(times):
                    constant = _forward_turn(sums, results, ctx.loss, start, stop)
        ctx.early = None if ctx.loss is None else sums
        sums.let_go()
        outputs = results.finish()
        ctx.mark_non_differentiable(*(outputs[index] for index in constant))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise PlanError(
                "A chunked region has no second derivative. Use create_graph on the original model."
            )
        wholes, early, ctx.early = ctx.saved_tensors, ctx.early, None
        if early and [index for index, each in enumerate(given) if each is not None] == [ctx.loss]:
            return None, *early.finish(given[ctx.loss])
        del early
        pieces: Pieces = ctx.pieces
        sums = _Sums(pieces, wholes, ctx.needs_input_grad[1:])
        with ctx.modes.same_draws():
            for start, stop, times in pieces.turns(wholes):
                with counted(times):
                    _backward_turn(sums, ctx.modes, given, start, stop)
        return None, *sums.finish()


def _forward_turn(sums: "_Sums", results: Results, loss: int | None, start: int, stop: int) -> list[int]:
    """Returns the outputs that take no gradient."""
    if loss is None:
        results.add(sums.pieces.body(start, stop, *sums.pieces.take(sums.wholes, start, stop)), start, stop)
        return [
            index
            for index, example in enumerate(sums.pieces.examples)
            if not (example.is_floating_point() or example.is_complex())
        ]
    leaves, parts = sums.record(start, stop)
    results.add(parts, start, stop)
    constant, scalar = [index for index, part in enumerate(parts) if not part.requires_grad], parts[loss]
    del parts
    with torch.autocast(scalar.device.type, enabled=False):
        sums.add(leaves, [(scalar, torch.ones_like(scalar))], start, stop)
    return constant


def _backward_turn(
    sums: "_Sums", modes: "_Modes", given: Sequence[Tensor | None], start: int, stop: int
) -> None:
    with modes.autocast():
        leaves, parts = sums.record(start, stop)
    seeds = [
        (part, merge.take(gradient, start, stop) if isinstance(merge, Axis) else gradient)
        for part, merge, gradient in zip(parts, sums.pieces.merges, given, strict=True)
        if gradient is not None
    ]
    del parts
    sums.add(leaves, seeds, start, stop)


def _loss_index(pieces: Pieces, wholes: Sequence[Tensor], modes: "_Modes") -> int | None:
    """The loop's one scalar sum. In float16, gradients need the loss scale that only backward knows."""
    if torch.float16 in (modes.dtype, *(whole.dtype for whole in wholes)):
        return None
    sums = [i for i, v in enumerate(pieces.examples) if v.numel() == 1 and v.dtype.is_floating_point]
    return sums[0] if len(sums) == 1 and pieces.merges[sums[0]] == "sum" else None


class _Sums:
    """The gradients of a loop's inputs, while they are being added up."""

    def __init__(self, pieces: Pieces, wholes: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self.pieces, self.wholes, self._wanted = pieces, [whole.detach() for whole in wholes], wanted
        self._totals: Gradients = [None] * len(wholes)
        self._dtypes = [whole.dtype for whole in wholes]

    def record(self, start: int, stop: int) -> tuple[list[Tensor], Sequence[Tensor]]:
        """One piece's inputs, as leaves, and its results."""
        pairs = zip(self.pieces.take(self.wholes, start, stop), self.pieces.inputs, strict=True)
        leaves = [piece.detach().requires_grad_(self._wanted[index]) for piece, (index, _) in pairs]
        # Hooks of the caller's, such as a checkpoint's, must not see tensors that are used up at once.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same):
            return leaves, self.pieces.body(start, stop, *leaves)

    def add(self, leaves: list[Tensor], seeds: list[tuple[Tensor, Tensor]], start: int, stop: int) -> None:
        seeds = [(part, seed) for part, seed in seeds if part.requires_grad]
        wanted = [
            (leaf, *place)
            for leaf, place in zip(leaves, self.pieces.inputs, strict=True)
            if leaf.requires_grad
        ]
        if not seeds:
            return
        parts, given = zip(*seeds, strict=True)
        found = torch.autograd.grad(parts, [leaf for leaf, _, _ in wanted], given, allow_unused=True)
        for (_, index, axis), gradient in zip(wanted, found, strict=True):
            if gradient is not None:
                self._add(index, axis, gradient, start, stop)

    def _add(self, index: int, axis: Axis | None, gradient: Tensor, start: int, stop: int) -> None:
        whole, total = self.wholes[index], self._totals[index]
        if total is None:
            dtype = whole.dtype if axis else accumulator_dtype(whole)
            total = self._totals[index] = torch.zeros_like(whole, dtype=dtype)
        if axis:
            axis.add(total, gradient, start, stop)
        else:
            total.add_(gradient)

    def let_go(self) -> None:
        """Of the inputs, which autograd alone should keep."""
        self.wholes = []

    def finish(self, factor: Tensor | None = None) -> Gradients:
        totals, self._totals = self._totals, []
        present = [total for total in totals if total is not None]
        if are_ghosts(present):
            forget_values(present)
        for total in present if factor is not None else ():
            total.mul_(factor.reshape(()))  # type: ignore[union-attr]
        return [None if t is None else t.to(dtype) for t, dtype in zip(totals, self._dtypes, strict=True)]


def _same(tensor: Tensor) -> Tensor:
    return tensor


class _Modes:
    """Autocast and the random generators, as they were when the loop began."""

    def __init__(self, wholes: Sequence[Tensor], is_random: bool) -> None:
        self._device = next((whole.device for whole in wholes if not whole.is_cpu), torch.device("cpu"))
        kind = self._device.type
        self.dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        accelerators = [] if kind == "cpu" else [self._device]
        self._rng = RngState(accelerators, only_torch=True) if is_random and not are_ghosts(wholes) else None

    def autocast(self) -> torch.autocast:
        """Its cache would keep a cast of every piece, since each is a leaf."""
        return torch.autocast(self._device.type, self.dtype, self.dtype is not None, cache_enabled=False)

    @contextlib.contextmanager
    def same_draws(self) -> Iterator[None]:
        if self._rng is None:
            yield
            return
        with threads.alone(), self._rng.replayed():
            yield
