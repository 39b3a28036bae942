"""Running a step while watching every op, with or without its data."""
