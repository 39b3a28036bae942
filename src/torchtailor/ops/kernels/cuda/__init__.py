"""What CUDA kernels allocate through torch's allocator. Scratch under a megabyte is mostly left out."""

from torchtailor.ops.kernels.cuda import attention, convolution, indexing, layers, recurrent, reductions

__all__ = ["attention", "convolution", "indexing", "layers", "recurrent", "reductions"]
