"""The cost of an operator that could not be timed."""

# A round-numbered data-centre GPU. Planners depend only on the ratios.
_FLOPS_PER_NS = 100_000
_BYTES_PER_NS = 2_000
_LAUNCH_NS = 3_000


def estimate_ns(flops: int, moved_bytes: int) -> int:
    return _LAUNCH_NS + max(flops // _FLOPS_PER_NS, moved_bytes // _BYTES_PER_NS)
