"""Runs ops on ghosts: tensors that have everything but their data. See `values` for what is known of them."""

import gc
import sys
import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from torchtailor._torch import checks
from torchtailor._torch.dispatch import decompose, unintercepted
from torchtailor._torch.storage import is_wrapper, while_unsealed
from torchtailor.errors import TraceError
from torchtailor.ops.call import Call, tensors_in
from torchtailor.ops.traits import OpTraits, traits_of
from torchtailor.trace import computing, irregular, sparse, values
from torchtailor.trace.adoption import Adoptions
from torchtailor.trace.bounds import bounds_after, set_bounds
from torchtailor.trace.choices import Choices, Note, Unknowable
from torchtailor.trace.cuda.layers import runs_on_cpu
from torchtailor.trace.guesses import (
    BALANCED_COUNTS,
    BALANCED_ROUTING,
    COUNTING_OPS,
    HIGHEST_DRAW,
    ends_routing,
    guess_outputs,
    make_agree,
)
from torchtailor.trace.layout import Layout, map_leaves
from torchtailor.trace.ledger import Kind, Ledger
from torchtailor.trace.reading import Reader, needs_values
from torchtailor.trace.shapes import Outcome, Output, infer, map_inputs, with_device
from torchtailor.trace.values import Guess, Recipe

aten = torch.ops.aten
MOST_OPS = 2_000_000
_CHECKED_EACH_TIME = ("aten._is_all_true", "aten.embedding")

_WRITES_OUTSIDE = (
    "The step writes to a tensor that is neither the model's nor an input. That write did not happen, even "
    "if a flag now says so. If it fills a table once, call the model before estimating it."
)


class Ghosts:
    """The `Runner` of an estimate."""

    def __init__(self, ledger: Ledger, *, draw: float = HIGHEST_DRAW, choices: Choices | None = None) -> None:
        checks.dataless_tensors()
        self.adoptions = Adoptions(ledger)
        self.reader = Reader(choices)
        self._choices = choices
        self._draw = draw
        self._ops_left = MOST_OPS
        self._modules_imported = len(sys.modules)
        self._outcomes: dict[Hashable, Outcome] = {}
        self._outsiders: dict[int, Tensor] = {}  # held, as their owners hold the real ones
        self._outside_storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._outside_leaves: dict[int, tuple[Tensor, Tensor | None]] = {}

    def admit(self, call: Call, inputs: list[Tensor]) -> Call:
        """The call with a ghost for each tensor that came from outside: a global, or a closure's."""
        self._ops_left -= 1
        if self._ops_left < 0:
            raise Unknowable(f"the step has more than {MOST_OPS:,} ops. Does a loop fail to end?")
        if self._choices:
            self._choices.ops += 1
        if len(sys.modules) != self._modules_imported:
            # An import leaves cycles that hold its callers' tensors. A steady state has none.
            self._modules_imported = len(sys.modules)
            gc.collect(0)
        for tensor in inputs:
            if not values.is_ghost(tensor):
                return map_inputs(call, self._admit)
        return call

    def _admit(self, tensor: Tensor) -> Tensor:
        if values.is_ghost(tensor):
            return tensor
        # A custom Function's forward runs without grad mode, and still links its inputs into the graph.
        if tensor.requires_grad and (torch.is_grad_enabled() or (tensor.is_leaf and tensor.is_cpu)):
            self._shield(tensor)
        kind: Kind = "parameters" if isinstance(tensor, torch.nn.Parameter) else "inputs"
        ghost = self._outsiders[id(tensor)] = self.adoptions.ghost_of(tensor, kind)
        if kind == "inputs" and ghost.layout is torch.strided and not is_wrapper(ghost):
            self._outside_storages.add(ghost.untyped_storage())
        return ghost.requires_grad_(tensor.requires_grad)

    def _shield(self, tensor: Tensor) -> None:
        """Autograd has already linked the user's own tensor into the graph, and will give it a gradient."""
        if not tensor.is_leaf or tensor.device.type != "cpu":
            raise TraceError(
                "it uses a tensor that requires a gradient, but is neither the model's nor among the inputs. "
                "Detach that tensor, or pass it as an input"
            )
        if id(tensor) not in self._outside_leaves:
            self._outside_leaves[id(tensor)] = tensor, tensor.grad
            tensor.grad = None

    @property
    def outside_leaves(self) -> list[Tensor]:
        return [tensor for tensor, _ in self._outside_leaves.values()]

    def restore_outside_leaves(self) -> None:
        for tensor, gradient in self._outside_leaves.values():
            tensor.grad = gradient

    def run(self, call: Call, inputs: list[Tensor], key: Hashable) -> Any:
        op, traits = call.op, traits_of(call.op)
        self.reader.subscripts.settle(call)
        if traits.exchange:
            from torchtailor.trace.exchanges import exchanged  # not every torch has `distributed`

            return exchanged(call)
        outcome = None if traits.is_view else self._outcomes.get(key)
        if outcome and not (traits.reads_values or traits.name in _CHECKED_EACH_TIME):
            return self._produce(call, traits, outcome, inputs)
        if sparse.is_sparse_call(call, inputs):
            return sparse.run_sparse(self.reader, call)
        if traits.is_view:
            if "device" in call.kwargs:
                call = with_device(call, "cpu")
            if traits.name == "aten.set_" and call.args[1:]:
                storage = call[1].untyped_storage() if isinstance(call[1], Tensor) else call[1]
                return while_unsealed(storage, op, *call.args)
            return op(*call.args, **call.kwargs)
        if op is aten._nested_tensor_from_mask.default or any(tensor.is_nested for tensor in inputs):
            return irregular.run_nested(self.reader, call)
        if traits.reads_values and needs_values(call):
            return self.reader.run(call)
        if op is aten._is_all_true.default and not values.is_known(call[0]):
            self.reader.note(Note.CHECK)
            return self.lift(torch.tensor(True, device="cpu"))  # only assertions use it
        if op is aten.embedding.default:
            _check_indices(call[1], len(call[0]))
        if outcome is None:
            outcome = self._outcomes[key] = infer(call)
            if outcome.probed and op.namespace != "aten":
                self.reader.assume(f"{traits.name} returns the shapes that it does for zeros.")
        return self._produce(call, traits, outcome, inputs)

    def _produce(self, call: Call, traits: OpTraits, outcome: Outcome, inputs: list[Tensor]) -> Any:
        if outcome.is_largest:
            self.reader.note(Note.SIZE)
        if outcome.written and any(
            inputs[index].untyped_storage() in self._outside_storages for index in outcome.written
        ):
            self.reader.assume(_WRITES_OUTSIDE)
        operands = [] if traits.ignores_values else inputs
        if "grouped_mm" in traits.name:  # its kernel reads the counts, which decide its time and scratch
            for guess in self._guesses_behind(traits, operands) & {BALANCED_COUNTS}:
                self.reader.assume(guess.statement)
        is_known = not (traits.is_random or outcome.probed) and all(map(values.is_known, operands))
        is_known = is_known and runs_on_cpu(call)
        guesses = self._guesses_behind(traits, operands) if is_known else frozenset()
        if is_known and not guesses and computing.is_worth_computing(outcome, operands):
            return _assemble(outcome, inputs, computing.compute_now(call, outcome, inputs))
        is_known = is_known and not (any(guess.only_counts for guess in guesses) and ends_routing(call))
        deferred = computing.defer(call, outcome, operands, guesses) if is_known else None
        dtypes = (output.layout.dtype for output in outcome.outputs)
        bounds = bounds_after(call, inputs, dtypes) if guesses or not deferred else ()
        if deferred:
            storages = _absent(outcome, inputs, dict(enumerate(deferred[0])), dict(enumerate(deferred[1])))
        else:
            guessed = guess_outputs(call, outcome, self._draw)
            storages = _absent(outcome, inputs, guessed, guessed)
        result = _assemble(outcome, inputs, storages)
        for ghost, each in zip(tensors_in(result), bounds, strict=False) if bounds else ():
            set_bounds(ghost, each)
        if self._choices and self._choices.agree and not outcome.written:
            for ghost in tensors_in(result):
                make_agree(ghost)
        return result

    def lift(self, tensor: Tensor) -> Tensor:
        """A ghost for what `torch.tensor` or `from_numpy` made. Its memory may be an array's: copy it."""
        if tensor.is_meta:
            return values.blank(tensor.shape, tensor.dtype)
        copy = tensor.to("cpu", copy=True)
        values.claim(copy.untyped_storage())
        return copy

    def _guesses_behind(self, traits: OpTraits, operands: list[Tensor]) -> frozenset[Guess]:
        recipes = (values.contents(operand).recipe for operand in operands)
        guesses = frozenset(guess for recipe in recipes if recipe for guess in recipe.guesses)
        if traits.name in COUNTING_OPS and BALANCED_ROUTING in guesses:
            return guesses - {BALANCED_ROUTING} | {BALANCED_COUNTS}
        return guesses


def one_hot(indices: Tensor, num_classes: int = -1) -> Any:
    """torch's own reads the indices, only to check their range."""
    with unintercepted():
        is_known = not values.is_ghost(indices) or values.contents(indices).present
    if is_known or num_classes < 0:
        return decompose(aten.one_hot.default, indices, num_classes)
    return indices.new_zeros((*indices.shape, num_classes)).scatter_(-1, indices.unsqueeze(-1), 1)


def _check_indices(indices: Tensor, rows: int) -> None:
    """A sequence longer than the model's positions fails here in a real run, so it must in an estimate."""
    if values.contents(indices).present and indices.numel():
        lowest, highest = map(int, indices.aminmax())
        if lowest < 0 or highest >= rows:
            raise IndexError(
                f"index {lowest if lowest < 0 else highest} is outside an embedding of {rows} rows"
            )


def _absent(
    outcome: Outcome, inputs: list[Tensor], for_outputs: dict[int, Recipe], for_written: dict[int, Recipe]
) -> list[UntypedStorage | None]:
    for index, layout in outcome.resized:
        _resize(inputs[index], layout)
    for position, index in enumerate(outcome.written):
        values.overwrite(inputs[index], for_written.get(position))
    return [
        values.absent_storage(output.nbytes, for_outputs.get(index)) if output.source is None else None
        for index, output in enumerate(outcome.outputs)
    ]


def _resize(ghost: Tensor, layout: Layout) -> None:
    storage, layout = ghost.untyped_storage(), layout._replace(offset=int(ghost.storage_offset()))
    if layout.byte_range[1] > storage.nbytes():
        storage = values.absent_storage(layout.byte_range[1])
    while_unsealed(storage, ghost.set_, storage, layout.offset, layout.shape, layout.stride)


def _assemble(outcome: Outcome, inputs: list[Tensor], storages: list[UntypedStorage | None]) -> Any:
    if type(outcome.result) is Output and storages[0] is not None:
        return outcome.result.layout.on(storages[0])
    remaining = iter(storages)

    def build(output: Output) -> Tensor:
        storage = next(remaining)
        if storage is not None:
            return output.layout.on(storage)
        source = inputs[output.source or 0]
        if output.is_source:
            return source
        offset = output.layout.offset + int(source.storage_offset())
        return output.layout._replace(offset=offset).on(source.untyped_storage())

    return map_leaves(Output, build, outcome.result)
