"""Running a CUDA program with no GPU and no memory for its tensors, as CUDA would run it."""
