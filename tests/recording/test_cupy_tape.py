import threading

import pytest

import planner
from planner.recording.cupy_tape import CupyTape
from tests.support.fake_pool import fake_pool

cupy = pytest.importorskip("cupy")


@pytest.fixture(params=["fake", pytest.param("real", marks=pytest.mark.gpu)])
def pool(request):
    if request.param == "real":
        with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc):
            yield
    else:
        with fake_pool():
            yield


def rows(trace):
    b = trace.buffers
    return list(zip(*(c.tolist() for c in (b.size, b.start, b.end, b.keep)), strict=True))


def test_sizes_are_unrounded_and_a_view_holds_its_array(pool):
    with CupyTape() as tape:
        a = cupy.empty(1000, "u1")
        part = a[10:]
        del a
        b = cupy.empty(3000, "u1")
        del part
        c = cupy.empty(1000, "u1")
        del b
    assert rows(tape.trace) == [(1000, 0, 2, 0), (3000, 1, 3, 0), (c.nbytes, 2, 3, 1)]
    assert (tape.trace.live_bytes, tape.trace.alignment, tape.trace.device) == (4000, 512, "cuda:0")


def test_empty_arrays_and_frees_of_earlier_arrays_leave_no_mark(pool):
    earlier = cupy.empty(100, "u1")
    with CupyTape() as tape:
        cupy.empty(0)
        cupy.empty(7, "u1")
        del earlier
    assert rows(tape.trace) == [(7, 0, 1, 0)]


def test_a_free_on_another_thread_shows_when_the_address_comes_back(pool):
    with CupyTape() as tape:
        held = [cupy.empty(512, "u1")]
        thread = threading.Thread(target=held.clear)
        thread.start()
        thread.join()
        cupy.empty(512, "u1")
    assert rows(tape.trace) == [(512, 0, 1, 0), (512, 1, 2, 0)]


def test_tapes_nest_and_can_be_used_again(pool, tmp_path):
    inner = CupyTape()
    with CupyTape() as outer:
        for size in (1, 2):
            with inner:
                cupy.empty(size, "u1")
    assert rows(inner.trace) == [(2, 0, 1, 0)]
    assert len(outer.trace.buffers) == 2
    planner.save(outer.trace, tmp_path / "t.json")
    assert planner.load(tmp_path / "t.json").digest == outer.trace.digest


def test_each_device_has_its_own_trace():
    with fake_pool() as pool, CupyTape() as tape:
        cupy.empty(10, "u1")
        pool.device = 1
        cupy.empty(20, "u1")
    assert {name: t.live_bytes for name, t in tape.traces.items()} == {"cuda:0": 10, "cuda:1": 20}
    assert tape.trace.device == "cuda:1"


def test_misuse_is_explained():
    with CupyTape() as tape:
        with pytest.raises(planner.InputError, match="only after"):
            _ = tape.trace
        with pytest.raises(planner.InputError, match="recording already"):
            tape.__enter__()
    with pytest.raises(planner.InputError, match="no CuPy allocation"):
        _ = tape.trace


@pytest.mark.gpu
def test_streams_are_numbered_and_a_failed_request_is_left_out():
    with CupyTape() as tape:
        cupy.empty(8)
        with cupy.cuda.Stream():
            cupy.empty(8)
        with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
            cupy.empty(2**45, "u1")
    assert tape.trace.buffers.stream.tolist() == [0, 1]
