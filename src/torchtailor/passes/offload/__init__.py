"""A lever of `fit`: saved activations, weights and optimizer state wait in host memory, or on disk."""
