"""Models and their inputs, from the names that people type."""
