"""Research notes: a script, its figure and a short page each. `make analysis` rebuilds them."""
