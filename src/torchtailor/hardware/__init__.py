"""Devices, their speeds, and the caching allocator."""
