"""`optimize`: a call is recorded in `capture`, planned in `lowering` and run in `runtime`."""
