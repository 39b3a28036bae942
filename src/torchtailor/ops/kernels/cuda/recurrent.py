"""cuDNN's recurrent layers, and fused cells.

cuDNN does not publish how it sizes its reserve and workspace. These forms fit cuDNN 9.19 on an H200.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from torchtailor.ops.call import Call
from torchtailor.ops.kernels.cpu.sizes import copied, nbytes, new, require
from torchtailor.ops.kernels.cuda.reductions import staging
from torchtailor.ops.kernels.cuda.rules import gpu_of, outputs, workspace

_GATES = (1, 1, 4, 3)
_KEPT_PER_STATE = (1, 1, 5, 6)
"""By cuDNN's mode: ReLU, tanh, LSTM, GRU."""
_AREA_BYTES = 8_700_000
_PERSISTENT_STATES = {0: (6, 13), 1: (6, 13), 2: (21, 21)}
"""By mode: in inference, and in training."""


@dataclass(frozen=True)
class _Stack:
    call: Call

    @property
    def directions(self) -> int:
        return int(1 + self.call["bidirectional"])

    @property
    def states(self) -> int:
        """The bytes of one layer's hidden states, for all steps."""
        data = self.call["input"]
        return int(data.shape[:-1].numel() * self.directions * self.call["hidden_size"] * data.element_size())

    @property
    def gates(self) -> int:
        return _GATES[int(self.call["mode"])]

    def reserve(self) -> int:
        """What each layer keeps for backward, and the outputs between layers."""
        layers = int(self.call["num_layers"])
        return self.states * (layers * _KEPT_PER_STATE[int(self.call["mode"])] + layers - 1)

    def scratch(self) -> int:
        """A copy of the weights, a fixed area for each layer and direction, and one layer's activations."""
        call, directions = self.call, self.directions
        weights: int = sum(weight.numel() for weight in call["weight"]) * call["input"].element_size()
        fixed = weights + _AREA_BYTES * int(call["num_layers"]) * directions
        states, inputs = self.states, int(nbytes(call["input"]))
        if self.is_persistent:
            return fixed + states * _PERSISTENT_STATES[int(call["mode"])][bool(call["train"])] + inputs
        forward = states * (self.gates + 2 * directions - 1) + inputs
        backward = states * (2 + directions) + max(states, directions * inputs) + 2 * inputs
        return fixed + (max(forward, backward) if call["train"] else forward)

    @property
    def is_persistent(self) -> bool:
        """Whether torch asks for the kernel that keeps a small float16 layer's weights on the chip."""
        call, data = self.call, self.call["input"]
        is_simple = call["num_layers"] == self.directions == 1 and not (
            call["batch_sizes"] or call["proj_size"]
        )
        is_tiled = call["hidden_size"] % 128 == data.shape[-1] % 128 == 0 and call["hx"].shape[1] <= 128
        return data.dtype is torch.float16 and call["mode"] in _PERSISTENT_STATES and is_simple and is_tiled


@outputs("aten._cudnn_rnn.default")
def _forward(call: Call) -> tuple[Tensor, ...]:
    stack, data, state, cell = _Stack(call), call["input"], call["hx"], call["cx"]
    features = call["weight"][0].shape[1]
    require(data.shape[-1] == features, f"the layer takes {features} features, but got {list(data.shape)}")
    width = stack.directions * (call["proj_size"] or call["hidden_size"])
    if call["batch_first"] and not call["batch_sizes"]:
        output = new((data.shape[1], data.shape[0], width), data.dtype).transpose(0, 1)
    else:
        output = new((*data.shape[:-1], width), data.dtype)
    return (
        output,
        new(state.shape, state.dtype),
        new((0,) if cell is None else cell.shape, state.dtype),
        new((stack.reserve() * call["train"],), torch.uint8),
        call["weight_buf"],
    )


@outputs("aten._cudnn_rnn_backward.default")
def _backward(call: Call) -> tuple[Tensor | list[Tensor] | None, ...]:
    require(call["train"], "cuDNN has no backward for a recurrent layer in eval mode")
    data, state, cell = call["input"], call["hx"], call["cx"]
    steps_first = data.transpose(0, 1) if call["batch_first"] and not call["batch_sizes"] else data
    gradient = new(steps_first.shape, data.dtype)
    return (
        gradient if steps_first is data else gradient.transpose(0, 1),
        new(state.shape, state.dtype),
        None if cell is None else new(cell.shape, cell.dtype),
        [new(weight.shape, data.dtype) for weight in call["weight"] if call["output_mask"][3]],
    )


def _copied_steps_first(call: Call, tensor: Tensor | None) -> int:
    is_transposed = tensor is not None and call["batch_first"] and not call["batch_sizes"]
    return copied(tensor.transpose(0, 1) if tensor is not None and is_transposed else tensor)


@workspace("aten._cudnn_rnn.default")
def _forward_scratch(call: Call) -> int:
    return _Stack(call).scratch() + _copied_steps_first(call, call["input"])


@workspace("aten._cudnn_rnn_backward.default")
def _backward_scratch(call: Call) -> int:
    gradient = call["grad_output"]
    copies = nbytes(call["output"]) if gradient is None else _copied_steps_first(call, gradient)
    return _Stack(call).scratch() + _copied_steps_first(call, call["input"]) + copies


@outputs("aten._thnn_fused_gru_cell.default")
def _gru_cell(call: Call) -> tuple[Tensor, Tensor]:
    state = call["hx"]
    return new(state.shape, state.dtype), new((len(state), 5 * state.shape[1]), state.dtype)


@outputs("aten._thnn_fused_gru_cell_backward.default")
def _gru_cell_backward(call: Call) -> tuple[Tensor | None, ...]:
    (batch, width), dtype = call["grad_hy"].shape, call["grad_hy"].dtype
    gates = (new((batch, 3 * width), dtype) for _ in range(2))
    biases = (new((3 * width,), dtype) if call["has_bias"] else None for _ in range(2))
    return *gates, new((batch, width), dtype), *biases


@workspace("aten._thnn_fused_gru_cell_backward", "aten._thnn_fused_lstm_cell_backward_impl")
def _cell_backward_scratch(call: Call) -> int:
    """The bias's gradient is the sum of the gates' over the batch."""
    return staging(call.outputs[0], [0], torch.float32.itemsize, gpu_of(call)) if call["has_bias"] else 0
