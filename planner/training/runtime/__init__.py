"""Following a plan: calls, compiled graphs, transfers and the optimizer."""
