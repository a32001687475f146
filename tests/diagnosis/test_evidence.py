"""A verdict needs evidence, advice must apply, and a recorded fact beats the model."""

import json

import pytest

import planner
from planner import explain, tune
from tests.support.reports import layered
from tests.support.snapshots import (
    as_modelled,
    entry,
    frames,
    freed,
    loaded,
    segment,
    written,
)
from tests.support.traces import MiB, op, spans, trace_of

GiB = 2**30
LINEAR = ("/env/site-packages/torch/nn/modules/linear.py", 1, "forward")


class Profile:
    """Writes a profiler trace of one GPU, event by event."""

    def __init__(self, allocated=0, reserved=0, device_type=1):
        self.events, self.allocated, self.reserved = [], allocated, reserved
        self.device_type = device_type

    def change(self, size, address, operator=None, name="[memory]"):
        time = 10 * len(self.events)
        self.allocated += size * (name == "[memory]")
        self.reserved = max(self.reserved, self.allocated)
        args = {"Bytes": size, "Addr": address, "Device Type": self.device_type}
        args |= {"Total Allocated": self.allocated, "Total Reserved": self.reserved}
        self.events.append({"name": name, "ts": time + 1, "args": args})
        if operator:
            self.events.append({"cat": "cpu_op", "name": operator, "ts": time, "dur": 5})

    def load(self, folder, **more):
        (folder / "p.json").write_text(json.dumps({"traceEvents": self.events, **more}))
        return planner.load(folder / "p.json")


@pytest.mark.parametrize("is_freed", [True, False])
def test_layers_are_not_called_a_leak(tmp_path, is_freed):
    profile = Profile()
    for layer in range(10):
        profile.change(4 * MiB, layer, "aten::linear")
    for layer in range(10 * is_freed):
        profile.change(-4 * MiB, layer)
    shown = explain(profile.load(tmp_path))
    assert "each iteration" not in str(shown)
    assert (shown.growth.certain, shown.growth.released) == (False, is_freed)
    assert ("if they are iterations" in shown.verdict) == (not is_freed)


def test_layers_that_a_head_follows_are_no_repeats_at_all(tmp_path):
    profile = Profile()
    for layer in range(10):
        profile.change(4 * MiB, layer, "aten::linear")
    profile.change(MiB, 99, "aten::softmax")
    assert explain(profile.load(tmp_path)).growth is None


def test_nor_are_layers_that_one_call_reaches(tmp_path):
    trace = spans(*((4 * MiB, layer, 10) for layer in range(10)))
    stack = frames(LINEAR, ("main.py", 3, "main"))
    shown = explain(written(tmp_path, as_modelled(trace, stack_of=lambda row: stack)))
    assert (shown.growth.sources, "keeps" in shown.verdict) == ([], False)


def test_steps_with_a_backward_pass_can_leak(tmp_path):
    profile = Profile()
    for step in range(10):
        profile.change(4 * MiB, step, "aten::linear")
        profile.change(MiB, 99, "autograd::engine::evaluate_function: MmBackward0")
        profile.change(-MiB, 99)
    assert (
        "aten::linear keeps 4.00 MiB more each iteration."
        in explain(profile.load(tmp_path)).verdict
    )


@pytest.mark.parametrize(
    ("reserved", "request_", "device", "cause"),
    [
        (10, 100, None, "live data"),
        (40, 20, None, "fragmentation"),
        (20, 20, None, "unknown"),
        (20, 20, 24, "live data"),
    ],
)
def test_the_failed_request_of_a_profiler_trace(tmp_path, reserved, request_, device, cause):
    profile = Profile(reserved=reserved * GiB)
    profile.change(10 * GiB, 1)
    profile.change(request_ * GiB, 0, name="[OutOfMemory]")
    properties = [{"id": 0, "totalGlobalMem": device * GiB}] if device else []
    planner.save(profile.load(tmp_path, deviceProperties=properties), tmp_path / "converted.json")
    failed = explain(tmp_path / "converted.json").failed_request
    assert (failed.size_bytes, failed.cause) == (request_ * GiB, cause)
    assert tune(tmp_path / "converted.json").smallest_capacity_bytes == (10 + request_) * GiB


@pytest.mark.parametrize(("earlier", "reserved"), [(5 * MiB + 512, 6 * MiB), (41 * MiB, 42 * MiB)])
def test_unknown_earlier_blocks_take_no_more_than_they_must(tmp_path, earlier, reserved):
    profile = Profile(earlier, reserved)
    profile.change(512, 1)
    assert explain(profile.load(tmp_path)).reserved_bytes == reserved


def test_a_saving_is_counted_from_what_the_run_really_reserved():
    rising = [{"id": str(n), "size": 20 * n * MiB, "start": n, "end": n + 1} for n in (2, 3, 4, 5)]
    trace = trace_of(rising, recorded_reserved_bytes=100 * MiB)
    shown = explain(trace)
    assert not tune(trace).helps
    assert [remedy.saving_bytes for remedy in shown.remedies[:2]] == [0, 0]
    assert shown.verdict.startswith("Live data: the allocator reserves up to 100.00 MiB")


def test_settings_are_not_offered_silently_for_the_host(tmp_path):
    profile = Profile(device_type=0)
    profile.change(MiB, 1)
    assert any("on cpu, where" in note for note in tune(profile.load(tmp_path)).notes)


def one_after_another(*sizes, **fields):
    """Entries and segments of blocks that each get a new segment, and leave it cached."""
    places = [(1024 * MiB * n, size * MiB) for n, size in enumerate(sizes)]
    entries = []
    for place in places:
        entries += [entry(a, *place, **fields) for a in ("segment_alloc", "alloc")] + freed(*place)
    return entries, [segment(*place) for place in places]


def test_a_setting_that_the_run_ignored_is_not_recommended(tmp_path):
    run = one_after_another(40, 60, 80, 100)
    assert "expandable_segments:True" in tune(loaded(tmp_path, *run)).best.settings
    stated = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    tuning = tune(loaded(tmp_path, *run, allocator_settings=stated))
    assert (
        "expandable_segments:True" not in tuning.best.settings + tuning.smallest_capacity_settings
    )
    assert any("already had expandable_segments" in note for note in tuning.notes)


@pytest.mark.parametrize(("in_force", "segment_mib"), [(0, 36), (4, 40)])
def test_the_values_in_force_beat_the_settings_string(tmp_path, in_force, segment_mib):
    entries = [entry("segment_alloc", 0, segment_mib * MiB), entry("alloc", 0, 35 * MiB)]
    stated = {"PYTORCH_CUDA_ALLOC_CONF": "roundup_power2_divisions:2"}
    stated["roundup_power2_divisions"] = {str(2**n): in_force for n in range(16)}
    segments = [segment(0, segment_mib * MiB)]
    trace = loaded(tmp_path, entries + freed(0, 35 * MiB), segments, allocator_settings=stated)
    assert planner.evaluate(trace, "torch").traces[0]["torch"].reproduced


def test_a_request_past_the_fraction_can_fail_without_a_retry(tmp_path):
    trace = loaded(tmp_path, *one_after_another(30, 40))
    half = "torch:per_process_memory_fraction:0.5"
    strategies = [half, f"{half},throw_on_cudamalloc_oom:True"]
    [report] = planner.evaluate(trace, strategies, capacity="100MiB").traces
    assert [result.status for result in report.results] == ["ok", "over-budget"]


@pytest.mark.parametrize(("pool", "least"), [((0, 0), 40), ((3, 0), 70)])
def test_a_graph_capture_cannot_empty_the_cache(tmp_path, pool, least):
    entries, segments = one_after_another(30, 40, pool_id=(0, 0))
    for each in entries[4:6]:
        each["pool_id"] = segments[1]["segment_pool_id"] = pool
    assert tune(loaded(tmp_path, entries, segments)).current.smallest_capacity_bytes == least * MiB


@pytest.mark.parametrize("skipped", ["alloc", "segment_alloc", "segment_free"])
def test_a_history_with_one_kind_of_entry_left_out(tmp_path, skipped):
    entries, segments = one_after_another(30, 40)
    entries.insert(4, entry("segment_free", 0, 30 * MiB))
    try:
        said = loaded(tmp_path, [e for e in entries if e["action"] != skipped], segments[1:]).notes
    except planner.InputError as error:
        said = [str(error)]
    assert any("skip_actions" in text for text in said)
    assert loaded(tmp_path, entries, segments[1:]).notes == ()


def test_one_line_that_runs_a_whole_trainer_is_split_by_library_line(tmp_path):
    def stack(row):
        return frames(
            LINEAR, ("/env/site-packages/lib/net.py", row + 1, "f"), ("main.py", 3, "main")
        )

    trace = spans((30 * MiB, 0, 3), (20 * MiB, 1, 3), (12 * MiB, 2, 3))
    holders = explain(written(tmp_path, as_modelled(trace, stack_of=stack))).holders
    assert [(h.source, h.called_from, h.live_bytes // MiB) for h in holders] == [
        (f"lib/net.py:{line} (f)", "main.py:3 (main)", size)
        for line, size in ((1, 30), (2, 20), (3, 12))
    ]


def test_weights_that_hold_nearly_everything_are_split_by_module():
    modules = ["head", "layers.0.mlp", "layers.1.mlp"]
    buffers = [{"id": name, "size": 10 * MiB, "kind": "parameter"} for name in modules]
    trace = trace_of(buffers, [op("mm", name, "") | {"module": name} for name in modules])
    assert [(h.part, h.blocks) for h in explain(trace).holders] == [
        ("layers.*.mlp", 2),
        ("head", 1),
    ]


def test_blocks_of_unknown_origin_are_split_by_size():
    holders = explain(spans((4 * MiB, 0, 1), (4 * MiB, 0, 1), (3 * MiB, 0, 1))).holders
    assert [(h.part, h.blocks) for h in holders] == [
        ("blocks of 4.00 MiB", 2),
        ("blocks of 3.00 MiB", 1),
    ]


def test_a_trace_with_source_lines_is_grouped_by_them():
    first = explain(layered()).holders[0]
    assert (first.source, first.inside, first.kind) == ("net.py:7", "layer", "activation")
