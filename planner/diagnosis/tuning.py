"""Which PYTORCH_CUDA_ALLOC_CONF would have helped."""

import re
from collections.abc import Iterator
from itertools import compress

from planner.allocators.settings import Settings, unmodelled_items
from planner.allocators.torch_model import TorchModel
from planner.core.parallel import run_all
from planner.core.trace import Trace
from planner.core.units import format_bytes, parse_bytes
from planner.diagnosis.results import Trial, TuningData
from planner.diagnosis.search import Search, handicap

_MAX_SETTINGS = 200
_ALTERNATIVES = 4
_NOTABLE = 0.005  # of the peak
# The search below a bisected capacity. A short trace gets as many runs as the simulated events pay
# for, which nearly always reach its live peak; a longer one a fixed number, so that time is linear.
_SCAN_EVENTS, _SCAN_RUNS = 300_000, 24
_RIVALS = 4  # of the settings that survive in less than the best, how many are bisected


def find_settings(trace: Trace, capacity: int | str | None, jobs: int | None) -> TuningData:
    model = TorchModel(trace)
    limit = None if capacity is None else parse_bytes(capacity)
    search = Search(model, limit, model.fatal_failure, jobs)
    search.explore(_MAX_SETTINGS)
    own, best = search.own, search.best()

    others = [settings for settings in search.ranked() if settings not in (own, best)]
    # Of settings that reach the same peak, the simplest stands for them all.
    by_peak: dict[int, Settings] = {}
    for settings in [own, best, *others]:
        by_peak.setdefault(search.peak(settings), settings)
    runners_up = [s for s in by_peak.values() if s not in (own, best)][:_ALTERNATIVES]

    scan_runs = max(_SCAN_EVENTS // search.steps, _SCAN_RUNS)
    capacities = _capacities(search, [own, best], scan_runs, jobs)
    rivals = _surviving_below(search, others, min(capacities.values()), jobs)[:_RIVALS]
    rough = _capacities(search, [*runners_up, *rivals], 0, jobs)
    rival = sorted(rough, key=lambda s: rough[s] * handicap(s))[:1]
    capacities |= rough | _capacities(search, rival, scan_runs, jobs)
    tightest = min([best, own], key=capacities.__getitem__)
    if rival and capacities[rival[0]] * handicap(rival[0]) < capacities[tightest]:
        tightest = rival[0]

    def trial(settings: Settings) -> Trial:
        outcome = search.outcomes[settings]
        return Trial(
            settings=ready_to_paste(model, settings),
            peak_reserved_bytes=search.peak(settings),
            survives=search.survives(settings),
            retries=outcome.retries,
            smallest_capacity_bytes=capacities.get(settings),
        )

    shown = [s for s in others if s in runners_up or s == tightest]
    return TuningData(
        path=trace.path,
        name=trace.name,
        device=trace.device,
        live_bytes=trace.live_bytes,
        capacity_bytes=search.capacity,
        most_capacity_bytes=search.most_capacity,
        reproduced=None if model.reproduction is None else model.reproduction.exact,
        current=trial(own),
        best=trial(best),
        helps=best != own,
        saving_bytes=search.saving(best),
        smallest_capacity_bytes=capacities[tightest],
        smallest_capacity_settings=ready_to_paste(model, tightest),
        settings_tried=len(search.outcomes),
        alternatives=[trial(settings) for settings in shown],
        notes=[
            *caveats(search, limit),
            *_luck(search, best),
            *dict.fromkeys(requirements(model, best, tightest)),
        ],
    )


def _capacities(
    search: Search, candidates: list[Settings], scan_runs: int, jobs: int | None
) -> dict[Settings, int]:
    runs = [(settings, scan_runs) for settings in dict.fromkeys(candidates)]
    found = run_all(search.smallest_capacity, runs, description="Finding capacities", jobs=jobs)
    return {settings: capacity for (settings, _), capacity in zip(runs, found, strict=True)}


def _surviving_below(
    search: Search, candidates: list[Settings], capacity: int, jobs: int | None
) -> list[Settings]:
    """One run each shows which are worth a bisection."""
    runs = [(settings, int((capacity - 1) / handicap(settings))) for settings in candidates]
    survive = run_all(search.survives_in, runs, description="Finding capacities", jobs=jobs)
    return sorted(compress(candidates, survive), key=handicap)


def ready_to_paste(model: TorchModel, settings: Settings) -> str:
    """Keeps what the recording set besides. The defaults are spelled out, to replace its own."""
    kept = unmodelled_items(model.history.settings) if model.history else []
    return ",".join([str(settings) or "expandable_segments:False", *kept])


def caveats(search: Search, given_capacity: int | None) -> Iterator[str]:
    model = search.model
    if model.reproduction is None:
        yield "the trace has no allocator history, so the model could not be checked against it"
        if search.failure is None and (recorded := model.trace.recorded_reserved_bytes):
            yield (
                f"the real run reserved up to {format_bytes(recorded)}, where the model starts "
                "with an empty cache; a saving is counted from the lower of the two"
            )
    else:
        yield str(model.reproduction)
    if other := _other_allocator(model.trace):
        yield (
            f"this was recorded {other}, where PYTORCH_CUDA_ALLOC_CONF has no effect; "
            "the figures are for the same requests to PyTorch on a CUDA device"
        )
    if model.ignores_expandable:
        yield (
            "this run already had expandable_segments:True and made ordinary segments all the "
            "same, so its platform ignores the setting or it was set too late; it is not tried"
        )
    if model.capture_assumption:
        yield model.capture_assumption
    if model.start_assumption:
        yield f"{model.start_assumption}; what that alone saves is not counted"
    if given_capacity is None and search.capacity is not None:
        origin = "is what the recording shows"
        if search.most_capacity != search.capacity:
            least, most = map(format_bytes, (search.capacity, search.most_capacity or 0))
            origin = f"was between {least} and {most}, and each result holds at both"
        yield f"the capacity {origin}; see --capacity"
        if model.fatal_failure is not None and search.current.survived:
            yield "the failed request fits in that, so something else took memory from the device"
    if model.fatal_failure is not None:
        yield "the recording ends at its failed request, and the rest of the run may need more"
    elif search.failure is not None:
        yield "the program carried on after this failed request, so it may not have needed it"
    elif failures := len(model.failures.time):
        yield f"failed requests that the program got over are not counted (there are {failures:,})"


def _other_allocator(trace: Trace) -> str | None:
    if trace.source.get("recorder") in ("cupy-hook", "tensor-pool"):
        return "outside PyTorch's allocator"
    return f"on {trace.device}" if not (trace.device or "cuda").startswith("cuda") else None


def _luck(search: Search, best: Settings) -> Iterator[str]:
    """Ties between equal blocks go by address, and a new run gets new addresses."""
    if best == search.own:
        return
    expected, other = search.outcomes[best], search.with_other_ties(best)
    lead = "the result depends on the driver's addresses: in the opposite order"
    if expected.survived and not other.survived:
        yield f"{lead} the run does not fit"
    elif other.peak_reserved > expected.peak_reserved * (1 + _NOTABLE):
        yield f"{lead} it peaks at {format_bytes(other.peak_reserved)}"


def requirements(model: TorchModel, *recommended: Settings) -> Iterator[str]:
    own = model.own_settings
    frames = model.history.frames if model.history else ()
    for settings in recommended:
        if settings.large_segment_size_mb not in (
            own.large_segment_size_mb,
            Settings.large_segment_size_mb,
        ):
            yield "large_segment_size_mb is a recent setting, which older releases refuse"
        if settings.garbage_collection_threshold and settings.per_process_memory_fraction == 1:
            yield "garbage collection also needs torch.cuda.set_per_process_memory_fraction"
        newly_expandable = settings.expandable_segments and not own.expandable_segments
        if newly_expandable and any(re.match(r"\w:\\", frame.file) for frame in frames):
            yield "this was recorded on Windows, where PyTorch may ignore expandable_segments"
