"""What torch allocates around a oneDNN convolution.

A contiguous image is copied into the layout that the chosen kernel likes, and the result is copied back.
A channels-last one is used where it lies.
"""

from torchtailor.ops.kernels.cpu.conv_onednn_kernels import Kernel, data_kernel, forward_kernel, weight_kernel
from torchtailor.ops.kernels.cpu.conv_problem import Convolution
from torchtailor.ops.kernels.cpu.sizes import Ledger


def forward(conv: Convolution, ledger: Ledger) -> None:
    if not conv.transposed:
        _compute_output(conv, ledger)
        return
    mirror = conv.mirrored()
    kernel = data_kernel(mirror)
    # Only the undilated batched-matmul kernels add a bias themselves; the others go through a buffer.
    adds_bias = kernel.channels_last and not conv.is_dilated
    buffer = kernel.input or mirror.input_bytes() if conv.biased and not adds_bias else 0
    ledger.borrow(buffer, kernel.output, kernel.weight, kernel.scratch, kernel.input or mirror.input_bytes())
    _compute_input(mirror, ledger)


def backward(
    conv: Convolution, ledger: Ledger, gradient_copy: int, for_input: bool, for_weight: bool, for_bias: bool
) -> None:
    ledger.hold(gradient_copy)
    plain = conv.mirrored() if conv.transposed else conv
    if for_input:
        (_compute_output if conv.transposed else _compute_input)(plain, ledger)
    if for_weight or for_bias:
        _compute_weight(plain, ledger)


def _compute_output(conv: Convolution, ledger: Ledger) -> None:
    kernel = forward_kernel(conv)
    _run(conv, kernel, ledger, kernel.input, kernel.output, conv.output_bytes())


def _compute_input(conv: Convolution, ledger: Ledger) -> None:
    kernel = data_kernel(conv)
    _run(conv, kernel, ledger, kernel.output, kernel.input, conv.input_bytes())


def _run(conv: Convolution, kernel: Kernel, ledger: Ledger, source: int, laid_out: int, result: int) -> None:
    """Leaves `result` held. `source` and `laid_out` are the operand and the result in the kernel's layout."""
    if conv.is_channels_last:
        ledger.borrow(result, kernel.weight, kernel.scratch)
    else:
        ledger.borrow(source, kernel.weight, kernel.scratch, laid_out or result)
        # A channels-last result becomes a tensor first, and is made contiguous after that.
        ledger.borrow(laid_out or result, result, laid_out if kernel.channels_last else 0)
    ledger.hold(result)


def _compute_weight(conv: Convolution, ledger: Ledger) -> None:
    kernel = weight_kernel(conv)
    weight = conv.weight_bytes()
    laid_out = kernel.weight or weight
    ledger.hold(conv.biased * conv.out_channels * conv.dtype.itemsize)
    ledger.borrow(kernel.input, kernel.output, kernel.scratch, laid_out)
    ledger.borrow(laid_out, weight, weight * conv.is_channels_last)
    ledger.hold(weight)
