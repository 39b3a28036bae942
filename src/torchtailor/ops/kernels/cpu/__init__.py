"""What CPU kernels allocate."""
