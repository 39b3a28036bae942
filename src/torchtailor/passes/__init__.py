"""The planners. Each has a search that yields a record, and an apply that reads it."""
