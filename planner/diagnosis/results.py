"""What `explain` and `tune` find. docs/out-of-memory.md describes each field."""

from dataclasses import asdict, dataclass
from typing import Any, Literal


@dataclass(frozen=True, kw_only=True)
class Trial:
    """The run under one settings string."""

    settings: str
    peak_reserved_bytes: int
    survives: bool | None  # None where it depends on a capacity that is not known
    retries: int
    smallest_capacity_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class TuningData:
    path: str | None
    name: str
    device: str | None
    live_bytes: int
    capacity_bytes: int | None
    most_capacity_bytes: int | None  # above it where the recording only bounds the capacity
    reproduced: bool | None
    current: Trial
    best: Trial  # `current`, if nothing helps
    helps: bool
    saving_bytes: int
    smallest_capacity_bytes: int
    smallest_capacity_settings: str
    settings_tried: int
    alternatives: list[Trial]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)


@dataclass(frozen=True, kw_only=True)
class FailedRequest:
    size_bytes: int
    stream: int
    source: str | None
    device_free_bytes: int | None
    largest_usable_block_bytes: int  # in its own stream and pool
    cause: Literal["live data", "private pool", "fragmentation", "unknown"]


@dataclass(frozen=True, kw_only=True)
class Holder:
    """The live blocks that one source line or one operator made."""

    source: str
    kind: str | None
    inside: str | None  # the library function that made most of these bytes
    live_bytes: int
    blocks: int
    called_from: str | None = None  # the user's line, where `source` is a library's
    part: str | None = None  # what sets it apart from other rows of the same source


@dataclass(frozen=True, kw_only=True)
class PinnedSegment:
    address: int
    segment_bytes: int
    live_bytes: int
    blocks: int
    source: str  # of its largest block


@dataclass(frozen=True, kw_only=True)
class Grower:
    source: str
    bytes_per_iteration: int
    first_bytes: int
    last_bytes: int


@dataclass(frozen=True, kw_only=True)
class Growth:
    """The first three rates are means, and leave out the first iteration."""

    iterations: int
    held_bytes_per_iteration: int  # live between iterations
    peak_bytes_per_iteration: int
    reserved_bytes_per_iteration: int
    sources: list[Grower]
    certain: bool  # the repeats are iterations, and cannot be layers
    released: bool  # most of what grew is freed before the recording ends


@dataclass(frozen=True, kw_only=True)
class Remedy:
    remedy: Literal["settings", "static plan", "recomputation"]
    peak_bytes: int | None
    saving_bytes: int | None
    fits: bool | None
    detail: str


@dataclass(frozen=True, kw_only=True)
class ExplanationData:
    path: str | None
    name: str
    device: str | None
    point: str
    time: int
    modelled: bool  # the addresses are the model's, since the trace has none
    reproduced: bool | None
    peak_reserved_bytes: int
    recorded_reserved_bytes: int | None
    capacity_bytes: int | None
    reserved_bytes: int  # the sum of the next four
    live_bytes: int
    rounding_bytes: int
    pending_bytes: int
    stranded_bytes: int
    releasable_bytes: int  # the part of the stranded bytes that empty_cache would return
    private_pool_bytes: int  # the part of the stranded bytes that private pools keep
    largest_free_block_bytes: int
    failed_request: FailedRequest | None
    holders: list[Holder]
    pinned_segments: list[PinnedSegment]
    growth: Growth | None
    baseline_bytes: int | None  # the peak that the remedies are measured against
    remedies: list[Remedy]
    verdict: str
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return asdict(self)
