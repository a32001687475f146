"""Learning what a step does: its operators, its storages and their lifetimes."""
