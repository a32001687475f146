import json
import os

import pytest

import planner
from tests.support import corpus
from tests.support.mutations import mutations


def change(time, size, address, total=None, device=(1, 0), reserved=0):
    args = {"Device Type": device[0], "Device Id": device[1], "Bytes": size, "Addr": address}
    args |= {"Total Allocated": total, "Total Reserved": reserved}
    return {"ph": "i", "name": "[memory]", "ts": time, "args": args}


@pytest.fixture
def load(tmp_path):
    def load(content, device=None):
        document = {"traceEvents": content} if isinstance(content, list) else content
        data = content if isinstance(content, bytes) else json.dumps(document).encode()
        (tmp_path / "profile").write_bytes(data)
        return planner.load(tmp_path / "profile", device)

    return load


def rows(trace):
    b = trace.buffers
    return list(zip(b.ids, b.size.tolist(), b.start.tolist(), b.end.tolist(), strict=True))


@pytest.mark.parametrize("name", corpus.files("profiler"))
def test_the_corpus(name):
    if name not in corpus.EXPECTED:
        with pytest.raises(planner.InputError, match=r"no addresses.*profile_memory=True"):
            corpus.load(name)
        return
    [(device, expected)] = corpus.EXPECTED[name]["devices"].items()
    trace = corpus.load(name)
    found = {
        "allocations": (trace.buffers.start > 0).sum(),
        "live_bytes": trace.live_bytes,
        "recorded_reserved_bytes": trace.recorded_reserved_bytes,
    }
    assert (trace.device, found) == (device, expected)
    assert not any("missing" in note for note in trace.notes)


def test_events_are_put_in_order_of_time_and_addresses_recur(load):
    trace = load([change(2, -8, 1), change(2, 4, 1), change(1.5, 8, 1), change(3, 0, 9)])
    assert rows(trace) == [("b0", 8, 1, 2), ("b1", 4, 3, 4)]
    assert (trace.alignment, trace.notes, trace.source["partial"]) == (512, (), False)


def test_frees_of_earlier_blocks_come_out_of_the_lump(load):
    trace = load([change(1, 2, 1, 7, reserved=20), change(2, -4, 9, 3, reserved=10)])
    assert rows(trace) == [("earlier0", 4, 0, 2), ("earlier", 1, 0, 3), ("b0", 2, 1, 3)]
    assert (trace.live_bytes, trace.recorded_reserved_bytes) == (7, 20)
    assert "partial" in trace.notes[0]
    assert load([change(1, -4, 9, 1)]).live_bytes == 5


def test_the_busiest_gpu_is_the_default(load):
    sizes = {(0, -1): 99, (6, 0): 1, (6, 1): 2}
    events = [change(1, size, 1, device=device) for device, size in sizes.items()]
    assert load(events).notes == ("using cuda:1 (2 B); --device picks cpu (99 B), cuda:0 (1 B)",)
    assert (load(events, "cpu").live_bytes, load(events, "cpu").alignment) == (99, 1)
    assert load(events, "0").live_bytes == 1
    with pytest.raises(planner.InputError, match="no device 'cuda:7', only 'cpu', 'cuda:0'"):
        load(events, "cuda:7")


@pytest.mark.parametrize(
    ("second", "note"),
    [
        (change(2, 8, 1), "1 do not pair up"),
        (change(2, -4, 1), "1 do not pair up"),
        (change(2, 8, 2, total=99), "1 disagree"),
        ({"name": "[OutOfMemory]"}, "out of memory"),
    ],
)
def test_doubts_are_noted(load, second, note):
    assert note in load([change(1, 8, 1, 8), second]).notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ([{"name": "aten::add", "args": 3}], "no memory events; record with"),
        (b'[{"name": "add", "ph": "X"}]', "no memory events"),
        (b"[[-1, 1, 512, 0]]", "a curve and no lifetimes"),
        (b'{"traceEvents": [\n{"name"', "line 2: the JSON is cut off"),
        ({"deviceProperties": []}, "missing required field traceEvents"),
        ([change(1, 8, None)], "no addresses"),
        ([change(None, 8, 1)], r"traceEvents\[0\].ts: expected a time"),
        ([change("nan", 8, 1)], "expected a time"),
        ([change(1, "many", 1)], r"traceEvents\[0\].args.Bytes"),
        ([change(1, 2**63, 1)], "Bytes"),
        ([change(1, 2**60, n) for n in range(9)], "overflows"),
    ],
)
def test_unusable_files_name_the_cause(load, content, cause):
    with pytest.raises(planner.InputError, match=cause):
        load(content)


def test_damaged_files_are_read_or_refused(load):
    events = [change(1, 2, 1, 7), change(2, -4, 9, 3), change(3, -2, 1, 1, reserved=20)]
    document = {"deviceProperties": [{"id": 0, "name": "GPU"}], "traceEvents": events}
    outcomes = set()
    for data in mutations(document, 5 * int(os.environ.get("PLANNER_EXAMPLES", "100"))):
        try:
            outcomes.add(type(planner.solve(load(data), "naive")))
        except planner.InputError:
            outcomes.add(None)
    assert outcomes == {planner.Plan, None}


def test_a_fresh_recording(tmp_path):
    torch = pytest.importorskip("torch")
    with torch.profiler.profile(profile_memory=True) as profiler:
        a = torch.ones(1000)
        b = a + a
        del a
        c = torch.cat([b, b])
    profiler.export_chrome_trace(str(tmp_path / "profile.json.gz"))
    trace = planner.load(tmp_path / "profile.json.gz", "cpu")
    made = [row[1:] for row in rows(trace) if row[2] > 0]  # earlier profiles may leave a lump
    assert made == [(4000, 1, 3), (4000, 2, 5), (c.nbytes, 4, 5)]


@pytest.mark.cuda(dry=True)
def test_a_fresh_gpu_recording_has_pytorchs_own_peak(tmp_path):
    torch = pytest.importorskip("torch")
    network = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(4))).cuda()
    inputs = torch.randn(4096, 256, device="cuda")
    network(inputs).sum().backward()
    torch.cuda.reset_peak_memory_stats()
    with torch.profiler.profile(profile_memory=True) as profiler:
        network.zero_grad()
        network(inputs).square().sum().backward()
    profiler.export_chrome_trace(str(tmp_path / "profile.json"))
    trace = planner.load(tmp_path / "profile.json")
    assert (trace.device, trace.live_bytes) == ("cuda:0", torch.cuda.max_memory_allocated())


@pytest.mark.parametrize("name", ['read "a", "b"', r"C:\users\me\net.py(3): forward", "a\tb"])
def test_names_as_pytorch_writes_them_unescaped(load, name):
    events = [{"ph": "X", "name": "NAME", "ts": 0}, change(1, 8, 1), change(2, -8, 1)]
    text = json.dumps({"traceEvents": events}, indent=1).replace("NAME", name)
    trace = load(text.encode())
    assert (rows(trace), "repaired" in trace.notes[0]) == ([("b0", 8, 1, 2)], True)
    cuts = [text[: at + 1] for at, letter in enumerate(text[:-1]) if letter in "]}"]
    lost_quote, lost_comma = text.replace('memory]"', "memory]", 1), text.replace("},", "}", 1)
    for damaged in (*cuts, lost_quote, lost_quote.replace("\n", ""), lost_comma):
        with pytest.raises(planner.InputError, match="JSON"):
            load(damaged.encode())


def test_a_damaged_number_is_not_repaired(load):
    text = json.dumps({"traceEvents": [change(1, 4096, 1)]})
    with pytest.raises(planner.InputError, match="invalid JSON"):
        load(text.replace("4096", "40x96").encode())
