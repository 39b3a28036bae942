"""What CPU kernels allocate.

Only memory from torch's allocator counts. The rules describe this machine: its thread count and instruction set.
"""

from torchtailor.ops.kernels.cpu import convolution, matmul, norms, recurrent

__all__ = ["convolution", "matmul", "norms", "recurrent"]
