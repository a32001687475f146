"""The cost of an operator that was imported or derived without a time."""

# A round-numbered data-centre GPU. A digest covers costs, so saved plans rely on these figures.
_FLOPS_PER_NS = 100_000
_BYTES_PER_NS = 2_000
_LAUNCH_NS = 3_000


def estimate_ns(flops: int, moved_bytes: int) -> int:
    return _LAUNCH_NS + max(flops // _FLOPS_PER_NS, moved_bytes // _BYTES_PER_NS)
