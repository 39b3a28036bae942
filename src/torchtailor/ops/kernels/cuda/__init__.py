"""What CUDA kernels allocate through torch's allocator."""

from torchtailor.ops.kernels.cuda import norms

__all__ = ["norms"]
