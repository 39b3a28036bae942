"""What real kernels allocate: their outputs and their scratch memory."""

from torchtailor.ops.kernels import cpu, cuda

__all__ = ["cpu", "cuda"]
