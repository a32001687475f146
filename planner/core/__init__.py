"""Traces, plans and the verifier. Imports nothing else of ours but the compiled modules."""
