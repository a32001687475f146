"""Running a PyTorch step inside a plan: rehearse it, lay it out, then follow the layout."""
