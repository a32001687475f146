"""The rules of both allocators, on traces small enough to work out on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from planner.allocators import cupy_pool
from planner.allocators.settings import Settings
from planner.allocators.torch_model import TorchModel, limits_for
from planner.allocators.workload import Detail
from planner.core.history import Action, Events
from tests.support import cli, generated, plain_allocators
from tests.support.traces import GiB, MiB, spans, tiny, trace_of


def program(text, **fields):
    """`a=30 b=1@2 -a`: allocate 30 MiB, allocate 1 MiB on stream 2, free the first."""
    buffers, words = {}, text.split()
    for time, word in enumerate(words):
        name, _, request = word.partition("=")
        size, _, stream = request.partition("@")
        if request:
            row = {
                "size": int(float(size) * MiB),
                "stream": int(stream or 0),
                **fields.get(name, {}),
            }
            buffers[name] = {"id": name, "start": time, "end": len(words), **row}
        else:
            buffers[name[1:]]["end"] = time
    return trace_of(list(buffers.values()))


def run(trace, settings="", capacity=None, ties=None):
    parsed = Settings.parse(settings)
    limits = limits_for(parsed, capacity and capacity * MiB)
    return TorchModel(trace, ties).run(parsed, limits, detail=Detail.everything)


def released(outcome):
    events = Events(*outcome.events).of(Action.segment_free, Action.segment_unmap)
    return (events.size // MiB).tolist()


def result(trace, strategy, **options):
    return planner.evaluate([trace], [strategy], replay="off", **options).traces[0][strategy]


@pytest.mark.parametrize(
    ("text", "settings", "reserved"),
    [
        ("a=1 b=1", "", 2),
        ("a=1 b=1.001", "", 22),
        ("a=9.9 b=9.9", "", 20),
        ("a=10 b=10.1", "", 22),
        ("a=5", "large_segment_size_mb:48", 48),
        ("a=20 -a b=8 c=8 d=4 -b -c e=16", "", 20),
        ("a=20 -a b=8 c=4 d=8 -b -d e=16", "", 36),
        ("a=30 -a b=30@1", "", 60),
        ("a=100 -a b=30", "", 100),
        ("a=100 -a b=30", "max_split_size_mb:100", 130),
        ("a=100 -a b=81", "max_split_size_mb:64", 100),
        ("a=100 -a b=80", "max_split_size_mb:64", 180),
        ("a=100 -a b=80 c=15", "max_split_size_mb:64,max_non_split_rounding_mb:21", 116),
        ("a=30 -a b=50 -b c=70", "", 150),
        ("a=30 -a b=50 -b c=70 d=0.1", "expandable_segments:True", 82),
    ],
)
def test_peak_reserved(text, settings, reserved):
    assert run(program(text), settings).peak_reserved == reserved * MiB


def test_a_private_pool_shares_nothing_and_is_not_emptied_for_a_retry():
    trace = program("a=30 -a b=30", a={"pool": 1})
    assert run(trace).peak_reserved == 60 * MiB
    assert not run(trace, capacity=59).survived


def test_a_large_block_keeps_a_remainder_of_up_to_one_mebibyte():
    sizes = [run(program(f"a={size}")).block_size[0] / MiB for size in (11, 10.5)]
    assert sizes == [12, 10.5]


def test_ties_go_by_address_or_by_the_segments_age():
    for ties, winner in (("address", 1), ("creation", 0)):  # later segments lie lower
        address = run(program("a=12 b=12 -a -b c=12"), ties=ties).address
        assert address[2] == address[winner]


def test_a_miss_empties_the_cache_and_retries_before_it_fails():
    outcome = run(program("a=30 b=1 -a -b c=50"), capacity=60)
    assert (outcome.survived, outcome.retries, released(outcome)) == (True, 1, [30, 2])
    pinned = result(program("a=30 -a b=2 c=50"), "torch", capacity="60MiB")
    assert pinned.status == "over-budget"
    assert "out of memory in 60.00 MiB: a request for 50.00 MiB fails at time 3" in pinned.reason


def test_oversize_blocks_are_released_first():
    one = run(program("a=70 b=100 c=200 -a -b -c d=30"), "max_split_size_mb:64", 380)
    assert (released(one), one.retries) == ([70], 0)
    several = run(program("a=66 b=70 c=80 -a -b -c d=140"), "max_split_size_mb:64", 300)
    assert (released(several), several.retries) == ([80, 70], 0)


def test_garbage_collection_releases_the_older_blocks_once_past_its_threshold():
    trace = program("a=30 b=40 -a c=2@1 d=2@1 -b e=50")
    assert released(run(trace, "garbage_collection_threshold:0.4", 200)) == [30]
    assert released(run(trace, "garbage_collection_threshold:0.5", 200)) == []
    assert released(run(trace, "garbage_collection_threshold:0.4")) == []


def test_a_retry_unmaps_only_whole_pages():
    outcome = run(program("a=10 b=60 c=10 -b d=70"), "expandable_segments:True", 120)
    assert (released(outcome), outcome.survived) == ([40], True)


def test_a_memory_fraction_counts_a_whole_segment_even_when_expandable():
    trace, expandable = program("a=40 -a b=60"), "expandable_segments:True"
    assert run(trace, expandable, 80).retries == 0
    assert run(trace, f"{expandable},per_process_memory_fraction:0.5", 160).retries == 1


def test_cupy_drops_its_cache_before_it_fails():
    trace = spans((2048, 0, 1), (3072, 1, 2))
    limited = result(trace, "cupy", capacity=4096)
    assert (limited.status, limited.peak_bytes) == ("ok", 3072)
    assert result(trace, "cupy").peak_bytes == 5120
    assert result(trace, "cupy", capacity=3071).status == "over-budget"


@pytest.mark.parametrize(("divisions", "size"), [(1, 4_194_816), (2, 6 * MiB), (4, 5 * MiB)])
def test_rounding_by_divisions(divisions, size):
    outcome = run(spans((4 * MiB + 1, 0, 1)), f"roundup_power2_divisions:{divisions}")
    assert outcome.block_size[0] == size


def test_expandable_segments_with_a_split_limit_grow_as_measured_on_a_gpu():
    def reserved(cycles):
        text = " ".join(f"a{n}=91 b{n}=45.5 c{n}=2 -a{n} -b{n}" for n in range(cycles + 1))
        strategy = "torch:expandable_segments:True,max_split_size_mb:128"
        return result(program(f"kept=64 {text}"), strategy).peak_bytes / MiB

    assert list(map(reserved, range(0, 101, 20))) == [220, 2980, 5760, 8520, 11300, 14060]


def test_sizes_have_64_bits():
    trace = spans((3 * GiB, 0, 2), (2**58, 0, 2))
    for strategy in ("torch", "cupy", "torch:expandable_segments:True"):
        assert 0 <= result(trace, strategy).peak_bytes - trace.live_bytes < 40 * MiB


def test_a_trace_with_operators_is_freed_as_recorded_and_written_in_place():
    assert result(tiny(), "cupy").peak_bytes == 5632
    outcome = result(tiny(), "torch")
    assert (outcome.peak_bytes, outcome.reproduced) == (2 * MiB, None)


def test_the_command_line_takes_pytorchs_string_and_warns(tmp_path):
    planner.save(program("a=5"), path := tmp_path / "trace.json")
    strategy = "torch:roundup_power2_divisions:[4:2,>:4],garbage_collection_threshold:0.5"
    [shown] = cli.run("compare", path, "-s", strategy, "--json").json["traces"][0]["results"]
    assert (shown["strategy"], shown["peak_bytes"]) == (strategy, 20 * MiB)
    assert "garbage_collection_threshold has no effect" in shown["note"]
    assert cli.run("compare", path, "-s", "torch:ties=oldest").status == 2


@st.composite
def programs(draw):
    size = st.sampled_from([0, 600, MiB, 3 * MiB, 9 * MiB, 12 * MiB]) | st.integers(1, 90 * MiB)
    row = st.tuples(size, st.integers(0, 30), st.integers(1, 12), st.integers(0, 1))
    return trace_of(
        [
            {"id": str(n), "size": size, "start": start, "end": start + length, "stream": stream}
            for n, (size, start, length, stream) in enumerate(draw(st.lists(row, max_size=60)))
        ]
    )


@given(programs(), st.sampled_from([1.1, 1.4, 99]))
def test_the_models_agree_with_their_plain_statements(trace, room):
    capacity = int(trace.live_bytes * room) // MiB + 1
    for outcome, rule, newest_first in [
        (run(trace, "", capacity, "address"), plain_allocators.torch_rule, True),
        (run(trace, "", capacity, "creation"), plain_allocators.torch_rule, False),
        (cupy_pool.simulate(trace, capacity * MiB), plain_allocators.cupy_rule, True),
    ]:
        expected = plain_allocators.peak_reserved(trace, rule, newest_first, capacity * MiB)
        assert (outcome.peak_reserved if outcome.survived else None) == expected


SETTINGS = [
    "expandable_segments:True",
    "expandable_segments:True,max_split_size_mb:24,large_segment_size_mb:11",
    "max_split_size_mb:24,roundup_power2_divisions:2,garbage_collection_threshold:0.3",
]


@given(programs() | generated.traces(), st.sampled_from(SETTINGS))
def test_live_blocks_never_overlap_whatever_the_settings(trace, settings):
    outcome = run(trace, settings, trace.live_bytes * 5 // 4 // MiB + 1)
    size, start, end, *_ = TorchModel(trace).workload.requests
    low, high = outcome.address, outcome.address + outcome.block_size
    clash = (start[:, None] < end) & (low[:, None] < high) & (size > 0)
    assert not np.triu(clash & clash.T, 1).any()
    assert (outcome.block_size >= size).all()
    assert outcome.peak_reserved >= trace.live_bytes
