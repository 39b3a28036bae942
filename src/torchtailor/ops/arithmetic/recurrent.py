"""Fused recurrent layers, counted as a loop over `linear` and the gates' arithmetic is."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from torchtailor.ops.arithmetic.formulas import elements, given, needs_grad, per_input, rule
from torchtailor.ops.call import Call
from torchtailor.ops.registry import Formula


class Cell(NamedTuple):
    """FLOPs are for one hidden unit in one step, apart from products and biases."""

    gates: int
    flops: int
    backward_flops: int


LSTM, GRU, ELMAN = Cell(4, 13, 23), Cell(3, 10, 19), Cell(1, 2, 4)
_CELL_BY_MODE = (ELMAN, ELMAN, LSTM, GRU)


@dataclass(frozen=True)
class _Sweep:
    """One layer, in one direction."""

    call: Call
    rows: int
    """Steps times sequences."""
    first_rows: int
    """Sequences in the first step, whose state is the initial one."""
    input_weight: Tensor
    hidden_weight: Tensor
    biases: Sequence[Tensor]
    projection: Tensor | None
    input_needs_grad: bool
    hidden_needs_grad: bool
    cell_needs_grad: bool

    @property
    def first_step_needs_grad(self) -> bool:
        """Before the projection."""
        states = self.input_needs_grad or self.hidden_needs_grad or self.cell_needs_grad
        return states or needs_grad(self.call, self.input_weight, self.hidden_weight, self.biases)

    @property
    def output_needs_grad(self) -> bool:
        return self.first_step_needs_grad or needs_grad(self.call, self.projection)

    @property
    def weights(self) -> tuple[Tensor | None, ...]:
        return self.input_weight, self.hidden_weight, self.projection

    def macs(self, _: Cell) -> int:
        return self.rows * elements(self.weights)

    def other_flops(self, cell: Cell) -> int:
        return self.rows * (len(self.input_weight) // cell.gates * cell.flops + elements(self.biases))

    def backward_macs(self, _: Cell) -> int:
        if not self.output_needs_grad:
            return 0
        later_rows = self.rows - self.first_rows
        return (
            self.rows * elements([weight for weight in self.weights if needs_grad(self.call, weight)])
            + elements(self.input_weight) * self.rows * self.input_needs_grad
            + elements(self.hidden_weight) * (self.rows if self.hidden_needs_grad else later_rows)
            + elements(self.projection) * (self.rows if self.first_step_needs_grad else later_rows)
        )

    def backward_other_flops(self, cell: Cell) -> int:
        gates = len(self.input_weight) // cell.gates * cell.backward_flops
        biases = elements([bias for bias in self.biases if needs_grad(self.call, bias)])
        return self.rows * (gates + biases) * self.output_needs_grad


def _onednn_sweeps(call: Call) -> Iterator[_Sweep]:
    """oneDNN runs one sweep a call, always on (steps, sequences, features)."""
    steps, sequences = call["input"].shape[:2]
    biases = (call[3], call[4]) if call["has_biases"] else ()
    wanted = (needs_grad(call, call[position]) for position in (0, 5, 6))
    yield _Sweep(call, steps * sequences, sequences, call[1], call[2], biases, None, *wanted)


def _cudnn_sweeps(call: Call) -> Iterator[_Sweep]:
    """cuDNN runs the whole stack. Each sweep's weights are: input, hidden, any biases, any projection."""
    source, stride, packing = call["input"], call["weight_stride0"], call["batch_sizes"]
    directions = 2 if call["bidirectional"] else 1
    rows, sequences = source.shape[:-1].numel(), call["hx"].shape[1]
    first_rows = (packing[0], packing[-1]) if packing else (sequences, sequences)
    wanted = [needs_grad(call, source), needs_grad(call, call["hx"]), needs_grad(call, call["cx"])]
    for layer in range(call["num_layers"]):
        sweeps = []
        for direction in range(directions):
            start = (layer * directions + direction) * stride
            weights = list(call["weight"][start : start + stride])
            projection = weights.pop() if call.get("proj_size") else None
            sweeps.append(
                _Sweep(
                    call,
                    rows,
                    first_rows[direction],
                    weights[0],
                    weights[1],
                    weights[2:],
                    projection,
                    *wanted,
                )
            )
        yield from sweeps
        wanted[0] = any(sweep.output_needs_grad for sweep in sweeps)


def _register(forward: str, backward: str, sweeps: Callable[[Call], Iterator[_Sweep]]) -> None:
    def total(quantity: Callable[[_Sweep, Cell], int]) -> Formula:
        return lambda call: sum(quantity(sweep, _CELL_BY_MODE[call["mode"]]) for sweep in sweeps(call))

    rule("recurrent", forward, total(_Sweep.other_flops), macs=total(_Sweep.macs))
    rule("recurrent", backward, total(_Sweep.backward_other_flops), macs=total(_Sweep.backward_macs))


_register("mkldnn_rnn_layer", "mkldnn_rnn_layer_backward", _onednn_sweeps)
_register("_cudnn_rnn miopen_rnn", "_cudnn_rnn_backward miopen_rnn_backward", _cudnn_sweeps)


def _fused_cell(cell: Cell) -> Formula:
    """CUDA's cells take gates that have been multiplied already."""
    return lambda call: (
        elements(call[2]) * (cell.flops + cell.gates * given(call, "input_bias", "hidden_bias"))
    )


rule("pointwise", "_thnn_fused_lstm_cell", _fused_cell(LSTM))
rule("pointwise", "_thnn_fused_gru_cell", _fused_cell(GRU))
rule("pointwise", "_thnn_fused_lstm_cell_backward_impl", per_input(LSTM.backward_flops, "cx"))
rule("pointwise", "_thnn_fused_gru_cell_backward", per_input(GRU.backward_flops))
