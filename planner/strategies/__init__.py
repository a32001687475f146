"""One small module for each strategy, and their registry."""
