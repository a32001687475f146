"""Running rowwise work a few rows at a time."""
