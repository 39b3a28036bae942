"""MACs and other FLOPs, a file per family of ops."""
