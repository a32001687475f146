"""Putting back what a rehearsal changed, and naming what cannot be put back."""
