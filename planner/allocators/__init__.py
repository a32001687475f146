"""Models of run-time allocators."""
