"""Running calls of a step by their programs."""
