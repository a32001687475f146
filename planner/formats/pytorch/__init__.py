"""The files that PyTorch writes: snapshots, profiler traces and execution traces."""
