import warnings
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

import planner
from planner.execution import cupy_allocator
from planner.execution.cupy_allocator import PlanDepartureWarning, PlannedAllocator
from planner.recording.cupy_tape import CupyTape
from tests.support.fake_pool import fake_pool
from tests.support.traces import spans, tiny, trace_of

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.filterwarnings(
    "error::planner.execution.cupy_allocator.PlanDepartureWarning"
)


@pytest.fixture
def pool():
    with fake_pool() as pool:
        yield pool


def program(addresses, second=1024, leak=None):
    a = cupy.empty(4096, "u1")
    b = cupy.empty(second, "u1")
    cupy.empty(0)
    addresses += [a.data.ptr, b.data.ptr]
    if leak is not None:
        leak.append(a[4000:])
    del a
    c = cupy.empty(4000, "u1")
    addresses.append(c.data.ptr)
    return c


def allocator_for(run, *arguments, **options):
    with CupyTape() as tape:
        result = run()
    del result
    return PlannedAllocator(tape.trace, *arguments, **options)


def test_every_run_gets_the_planned_offsets_of_one_arena(pool):
    allocator = allocator_for(lambda: program([]), "first-fit")
    pool.requests.clear()
    for _ in range(3):
        addresses = []
        with allocator:
            program(addresses)
        assert [address - addresses[0] for address in addresses] == [0, 4096, 0]
        assert (allocator.served, allocator.departures) == (3, [])
    assert pool.requests == [allocator.arena_bytes] == [5120]
    assert cupy.cuda.get_allocator() is pool


def test_another_size_goes_to_the_pool(pool):
    allocator = allocator_for(lambda: program([]))
    with pytest.warns(PlanDepartureWarning, match="request 1 is for 9000 bytes"), allocator:
        program([], second=9000)
    assert (allocator.served, pool.requests[-1]) == (2, 9000)


def test_a_late_free_never_has_its_bytes_handed_out(pool):
    allocator, addresses = allocator_for(lambda: program([])), []
    with pytest.warns(PlanDepartureWarning, match="still held by request 0"), allocator:
        program(addresses, leak=[])
    assert abs(addresses[2] - addresses[0]) >= 4096


def test_extra_requests_warn_once(pool):
    allocator = allocator_for(lambda: program([]))
    with pytest.warns(PlanDepartureWarning, match="past the 3 planned") as caught, allocator:
        program([])
        program([])
    assert (len(caught), len(allocator.departures)) == (1, 3)


def test_a_result_of_the_last_run_is_safe(pool):
    allocator = allocator_for(lambda: program([]))
    with allocator:
        first = program([])
    with pytest.warns(PlanDepartureWarning, match="earlier run"), allocator:
        second = program([])
    assert abs(first.data.ptr - second.data.ptr) >= 4000


def test_results_in_the_pool_can_be_held_across_runs(pool):
    allocator, results = allocator_for(lambda: program([]), results_in_pool=True), []
    for _ in range(3):
        with allocator:
            results.append(program([]))
        assert allocator.served == 2
    assert len({result.data.ptr for result in results}) == 3


def test_the_arena_outlives_release_while_an_array_is_in_it(pool):
    allocator = allocator_for(lambda: program([]))
    with allocator:
        result = program([])
    allocator.release()
    assert not pool.unused[5120]
    del result
    assert pool.unused[5120]


def test_an_error_in_the_program_restores_the_pool(pool):
    allocator = allocator_for(lambda: program([]))
    with pytest.raises(KeyError), allocator:
        raise KeyError
    assert cupy.cuda.get_allocator() is pool


scripts = st.lists(st.sampled_from([512, 700, 2048]) | st.integers(-4, -1), max_size=25)


def play(script, held):
    """A positive number allocates that many bytes; a negative one frees a recent array."""
    for action in script:
        if action > 0:
            held.append(cupy.empty(action, "u1"))
        elif -action <= len(held):
            del held[action]
        places = [(array.data.ptr, array.data.ptr + array.nbytes) for array in held]
        assert all(a[1] <= b[0] or b[1] <= a[0] for a, b in combinations(places, 2))


@given(scripts, scripts, st.integers(0, 25))
def test_live_arrays_never_overlap_however_the_program_departs(recorded, other, common):
    recorded, held = [512, *recorded], []
    with fake_pool(), warnings.catch_warnings():
        allocator = allocator_for(lambda: play(recorded, []))
        with allocator:
            play(recorded, held)
        warnings.simplefilter("ignore", PlanDepartureWarning)
        for script in (recorded[:common] + other, [a for a in recorded if a > 0]):
            with allocator:
                play(script, held)


def two_streams():
    buffers = [{"id": str(i), "size": 512, "start": i, "end": i + 1} for i in range(3)]
    buffers[1]["stream"] = 1
    return trace_of(buffers, alignment=512)


def test_streams_keep_their_memory_apart(pool, monkeypatch):
    stream, waits = 0, []
    monkeypatch.setattr(cupy_allocator, "current_stream", lambda cupy: stream)
    monkeypatch.setattr(PlannedAllocator, "_synchronize", lambda self: waits.append(stream))
    with PlannedAllocator(two_streams()) as allocator:
        first = cupy.empty(512, "u1").data.ptr
        stream = 77
        assert cupy.empty(512, "u1").data.ptr != first
        with pytest.warns(PlanDepartureWarning, match="another stream"):
            cupy.empty(512, "u1")
    assert (allocator.served, len(waits)) == (2, 2)


def test_unusable_traces_and_plans_are_refused():
    small, streams = spans((100, 0, 2), (100, 1, 2)), two_streams()
    for trace, plan, cause in [
        (tiny(), "pack", "allocations alone"),
        (small, planner.solve(small), "alignment of 512"),
        (small, planner.solve(streams), "another trace"),
        (streams, planner.solve(streams), "between streams"),
    ]:
        with pytest.raises(planner.InputError, match=cause):
            PlannedAllocator(trace, plan)


def smooth(field, rounds=5, leak=None):
    for _ in range(rounds):
        field = cupy.tanh(cupy.roll(field, 1, 0) + 2 * field - field.mean(axis=1, keepdims=True))
        if leak is not None:
            leak.append(field)
    return cupy.sort(field, axis=1).sum(axis=0)


@pytest.fixture
def field():
    field = cupy.linspace(-1, 1, 512 * 512).reshape(512, 512)
    smooth(field)
    return field


@pytest.mark.gpu
def test_real_kernels_give_the_same_result_with_nothing_from_the_pool(field):
    expected, allocator = smooth(field).get(), allocator_for(lambda: smooth(field))
    for run in range(3):
        with CupyTape() as witness, allocator:
            assert (smooth(field).get() == expected).all()
        assert allocator.served > 20
        sizes = [trace.buffers.size.tolist() for trace in witness.traces.values()]
        assert sizes == ([] if run else [[allocator.arena_bytes]])


@pytest.mark.gpu
def test_real_arrays_that_are_freed_late_keep_their_values(field):
    expected, leaked = [], []
    smooth(field, 7, expected)
    with pytest.warns(PlanDepartureWarning), allocator_for(lambda: smooth(field)):
        smooth(field, 7, leaked)
    assert all((a == b).all() for a, b in zip(expected, leaked, strict=True))


@pytest.mark.gpu
def test_real_streams_that_are_made_anew_in_each_run(field):
    def both():
        cupy.cuda.runtime.deviceSynchronize()
        with cupy.cuda.Stream(non_blocking=True) as side:
            left = smooth(field)
        right = smooth(field, 3)
        side.synchronize()
        return (left + right).get()

    expected, allocator = both(), allocator_for(both)
    for _ in range(3):
        with allocator:
            assert (both() == expected).all()
        assert allocator.served > 40
