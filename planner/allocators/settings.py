"""The settings of PyTorch's caching allocator, in the syntax of PYTORCH_CUDA_ALLOC_CONF."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from planner.core.errors import InputError, quote, suggest

UNLIMITED = 2**63 - 1

_OCTAVES = 16  # of request sizes: below 2 MiB, then each power of two up to 32 GiB and above
_MAX_MB = 2**30
_MAX_SEGMENT_MB = 2**16
_MAX_DIVISIONS = 2**30
_DEFAULT_SEGMENT_MB = 20

MODELLED_KEYS = (
    "expandable_segments",
    "max_split_size_mb",
    "max_non_split_rounding_mb",
    "large_segment_size_mb",
    "roundup_power2_divisions",
    "garbage_collection_threshold",
    "per_process_memory_fraction",
    "throw_on_cudamalloc_oom",
)
# PyTorch accepts these, and they do not change where a block goes on the device.
_INERT_KEYS = (
    "backend",
    "graph_capture_record_stream_reuse",
    "pinned_free_catch_all",
    "pinned_max_cached_size_mb",
    "pinned_max_round_threshold_mb",
    "pinned_num_register_threads",
    "pinned_reserve_segment_size_mb",
    "pinned_use_background_threads",
    "pinned_use_cuda_host_register",
    "pinned_use_hip_host_register",
    "release_lock_on_cudamalloc",
    "release_lock_on_hipmalloc",
)


def split_items(text: str) -> dict[str, str]:
    """`key:value,key:[a:b,c:d]` as a dictionary. `key=value` is accepted too."""
    text = re.sub(r"\s+", "", text).strip("\"'")
    text = re.sub(r"^PYTORCH_(CUDA_|HIP_)?ALLOC_CONF=", "", text).strip("\"'")
    items = {}
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\]?)+", text):
        key, *value = re.split("[:=]", item, maxsplit=1)
        items[key] = "".join(value)
    return items


@dataclass(frozen=True)
class Settings:
    """Two are equal if they make the allocator behave alike."""

    expandable_segments: bool = False
    max_split_size_mb: int | None = None
    max_non_split_rounding_mb: int = _DEFAULT_SEGMENT_MB
    large_segment_size_mb: int = _DEFAULT_SEGMENT_MB
    roundup_power2_divisions: tuple[int, ...] = (1,) * _OCTAVES
    garbage_collection_threshold: float = 0.0
    per_process_memory_fraction: float = 1.0
    throw_on_cudamalloc_oom: bool = False

    @classmethod
    def parse(cls, text: str, skip_unknown: bool = False) -> Self:
        """Follows PyTorch's rules. `skip_unknown` suits a string that some PyTorch has accepted."""
        items = split_items(text)
        for key, value in items.items():
            if key not in MODELLED_KEYS + _INERT_KEYS and not skip_unknown:
                raise InputError(f"unknown setting {quote(key)}; {suggest(key, MODELLED_KEYS)}")
            if not value and not skip_unknown:
                raise InputError(f"write the setting as {key}:VALUE")
        if items.get("backend", "native") != "native":
            raise InputError(f"backend {quote(items['backend'])} is not modelled, only 'native'")

        segment = _DEFAULT_SEGMENT_MB
        if "large_segment_size_mb" in items:
            segment = _megabytes("large_segment_size_mb", items["large_segment_size_mb"], 11)
            segment = min(segment, _MAX_SEGMENT_MB)
        values: dict[str, Any] = dict.fromkeys(
            ("large_segment_size_mb", "max_non_split_rounding_mb"), segment
        )
        for key, value in items.items():
            if key in ("max_split_size_mb", "max_non_split_rounding_mb"):
                values[key] = _megabytes(key, value, segment)
            elif key in ("garbage_collection_threshold", "per_process_memory_fraction"):
                values[key] = _share(key, value, may_be_whole=key.endswith("fraction"))
            elif key == "roundup_power2_divisions":
                values[key] = _divisions(value)
            elif key in ("expandable_segments", "throw_on_cudamalloc_oom"):
                if value not in ("True", "False"):
                    raise InputError(f"{key} must be True or False, not {quote(value)}")
                values[key] = value == "True"
        return cls(**values)

    def __str__(self) -> str:
        """What to put in PYTORCH_CUDA_ALLOC_CONF. The defaults give an empty string."""
        defaults = vars(Settings(max_non_split_rounding_mb=self.large_segment_size_mb))
        return ",".join(
            f"{key}:{_divisions_text(value) if isinstance(value, tuple) else value}"
            for key, value in vars(self).items()
            if value != defaults[key]
        )

    @property
    def changes(self) -> int:
        """How many settings differ from their defaults."""
        return len(split_items(str(self)))

    @property
    def max_split_size(self) -> int:
        return UNLIMITED if self.max_split_size_mb is None else self.max_split_size_mb << 20


def unmodelled_items(text: str) -> list[str]:
    items = split_items(text).items()
    return [f"{key}:{value}" for key, value in items if key not in MODELLED_KEYS]


def idle_settings(text: str, has_capacity: bool) -> Iterator[str]:
    """A warning for each setting in the string that would do nothing."""
    items, settings = split_items(text), Settings.parse(text)
    for key in items:
        if key in _INERT_KEYS:
            yield f"{key} has no effect on this model of device memory"
    if "max_non_split_rounding_mb" in items and settings.max_split_size_mb is None:
        yield "max_non_split_rounding_mb has no effect without max_split_size_mb"
    if "roundup_power2_divisions" in items and max(settings.roundup_power2_divisions) == 1:
        yield "roundup_power2_divisions has no effect below 2 divisions"
    if settings.per_process_memory_fraction < 1 and not has_capacity:
        yield "per_process_memory_fraction has no effect without --capacity"
    if settings.throw_on_cudamalloc_oom and settings.per_process_memory_fraction == 1:
        yield "throw_on_cudamalloc_oom acts only on a request that passes a memory fraction"
    if not settings.garbage_collection_threshold:
        return
    if settings.expandable_segments:
        yield "garbage_collection_threshold has no effect on expandable segments"
    elif not has_capacity:
        yield "garbage_collection_threshold has no effect without a memory fraction (--capacity)"
    elif settings.per_process_memory_fraction == 1:
        yield (
            "in PyTorch, garbage_collection_threshold has no effect without a memory fraction, "
            "so the capacity was taken to be one"
        )


def _megabytes(key: str, value: str, least: int) -> int:
    if not re.fullmatch(r"[0-9]{1,19}(\.[0-9]*)?", value):  # PyTorch drops a fraction
        raise InputError(f"{key} must be a whole number of MiB, not {quote(value)}")
    number = int(value.partition(".")[0])
    if number < least:
        raise InputError(f"{key} must be at least {least}, not {number}")
    return min(number, _MAX_MB)


def _share(key: str, value: str, may_be_whole: bool) -> float:
    try:
        share = float(value)
    except ValueError:
        share = 0
    if not (0 < share < 1 or (share == 1 and may_be_whole)):
        raise InputError(f"{key} must be between 0 and 1, not {quote(value)}")
    return share


def _power_of_two(value: str, what: str) -> int:
    if not re.fullmatch("[0-9]{1,19}", value) or int(value).bit_count() != 1:
        raise InputError(
            f"roundup_power2_divisions: {what} must be a power of two, not {quote(value)}"
        )
    return min(int(value), _MAX_DIVISIONS)


def _divisions(text: str) -> tuple[int, ...]:
    """In a list, the first key also covers smaller sizes, and ranges left out get no divisions."""
    if not text.startswith("["):
        return (_power_of_two(text, "the number of divisions"),) * _OCTAVES
    if not text.endswith("]"):
        raise InputError("roundup_power2_divisions: the list has no closing ]")
    divisions, last = [1] * _OCTAVES, None
    for item in filter(None, text[1:-1].split(",")):
        size, _, value = item.partition(":")
        count = 1 if value == "0" else _power_of_two(value, "the number of divisions")
        if size == ">":
            octaves = range((last or 0) + 1, _OCTAVES)
        else:
            octave = min(_power_of_two(size, "a size").bit_length(), _OCTAVES) - 1
            octaves, last = range(0 if last is None else octave, octave + 1), octave
        for octave in octaves:
            divisions[octave] = count
    return tuple(divisions)


def _divisions_text(divisions: tuple[int, ...]) -> str:
    changes = [n for n in range(_OCTAVES - 1) if divisions[n] != divisions[n + 1]]
    if not changes:
        return str(divisions[0])
    ranges = (f"{1 << n}:{divisions[n]}" for n in range(changes[0], changes[-1] + 1))
    return f"[{','.join(ranges)},>:{divisions[-1]}]"
