"""What CUDA kernels allocate."""
