"""oneDNN's LSTM: one direction of one layer per call. The other recurrent layers are loops of plain ops."""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import (
    FLOAT,
    copied,
    nbytes,
    new,
    outputs,
    require,
    round_up,
    workspace,
)

_GATES = 4
_PAGE = 4096
_CACHE_LINE = 64
# A page to align the scratchpad, and its tables of pointers.
_BOOKKEEPING = _PAGE + 568
_INFERENCE_BOOKKEEPING = _PAGE + 776


def _row(elements: int, size: int) -> int:
    """Whole cache lines, and never a multiple of 256 elements, which would alias in the cache."""
    padded = round_up(elements * size, _CACHE_LINE)
    return padded + _CACHE_LINE * (padded // size % 256 == 0)


def _pages(*regions: int) -> int:
    return sum(round_up(region, _PAGE) for region in regions)


@dataclass(frozen=True)
class _Layer:
    steps: int
    batch: int
    features: int
    hidden: int
    size: int

    @classmethod
    def of(cls, call: Call) -> "_Layer":
        steps, batch, features = call["input"].shape
        return cls(steps, batch, features, call["hidden_size"], call["input"].element_size())

    def states(self, size: int) -> int:
        """The input and the output of every step."""
        return 2 * (self.steps + 1) * self.batch * _row(max(self.features, self.hidden), size)

    def cells(self, size: int) -> int:
        return 2 * (self.steps + 1) * self.batch * self.hidden * size

    def gates(self, steps: int, size: int = FLOAT) -> int:
        return steps * self.batch * _row(_GATES * self.hidden, size)

    def hidden_rows(self, steps: int = 1) -> int:
        return steps * self.batch * _row(self.hidden, self.size)

    def weights(self, size: int) -> int:
        """Both matrices, transposed."""
        return (self.features + self.hidden) * _row(_GATES * self.hidden, size)

    def reserve(self) -> int:
        """What forward leaves for backward, with room for the gradients of the states."""
        forward = self.gates(self.steps, self.size), self.hidden_rows(self.steps), self.states(self.size)
        return _pages(
            *forward, self.cells(self.size), self.states(FLOAT), self.states(FLOAT), self.cells(FLOAT)
        )

    def training_scratch(self, steps_at_once: int) -> int:
        return _pages(self.gates(steps_at_once), self.hidden_rows(), self.hidden_rows()) + _BOOKKEEPING


@outputs("aten.mkldnn_rnn_layer.default")
def _results(call: Call) -> tuple[Tensor | None, ...]:
    layer, hidden, cell = _Layer.of(call), call["hx_"], call["cx_"]
    expected = call["weight0"].shape[1]
    require(layer.features == expected, f"the LSTM expects {expected} features, but got {layer.features}")
    return (
        new((layer.steps, layer.batch, layer.hidden), call["input"].dtype),
        new(hidden.shape, hidden.dtype),
        new(cell.shape, cell.dtype),
        # The kernel goes by the grad mode, not by its `train` argument.
        new((layer.reserve(),), torch.uint8) if torch.is_grad_enabled() else None,
    )


@workspace("aten.mkldnn_rnn_layer.default")
def _forward(call: Call) -> int:
    layer = _Layer.of(call)
    bias = _GATES * layer.hidden * layer.size
    if call.result[3] is not None:
        # A small batch multiplies the inputs of all steps in one product.
        return (
            bias + layer.weights(layer.size) + layer.training_scratch(layer.steps if layer.batch < 128 else 1)
        )
    # A lone sequence has wider blocks, and the inputs of all its steps in one product.
    block, steps = (32, layer.steps) if layer.batch == 1 else (16, 1)
    weights = (layer.features + layer.hidden) * _GATES * round_up(layer.hidden, block) * layer.size
    scratch = _pages(
        layer.states(layer.size), layer.cells(layer.size), layer.gates(steps), layer.hidden_rows()
    )
    return bias + weights + scratch + _INFERENCE_BOOKKEEPING


@outputs("aten.mkldnn_rnn_layer_backward.default")
def _gradients(call: Call) -> tuple[Tensor, ...]:
    bias = (_GATES * call["hidden_size"],)
    operands = call["input"].shape, call["weight1"].shape, call["weight2"].shape
    return tuple(
        new(shape, torch.float32)
        for shape in (*operands, bias, bias, call["hx_"].shape, call["cx_tmp"].shape)
    )


@workspace("aten.mkldnn_rnn_layer_backward.default")
def _backward(call: Call) -> int:
    layer = _Layer.of(call)
    incoming = 0
    for gradient, result in (("grad_output", "output"), ("grad_hy", "hy_"), ("grad_cy", "cy_")):
        incoming += nbytes(call[result]) if call[gradient] is None else copied(call[gradient])
        incoming += call[result].numel() * FLOAT * (layer.size < FLOAT)
    repadded_weights = sum(
        _GATES * layer.hidden * _row(width, layer.size)
        for width in (layer.features, layer.hidden)
        if _row(width, layer.size) != width * layer.size
    )
    bias = _GATES * layer.hidden * layer.size
    return incoming + bias + repadded_weights + layer.weights(FLOAT) + layer.training_scratch(layer.steps)
