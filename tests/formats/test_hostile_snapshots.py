"""Pickles that try to run code, to expand without end, or that are merely mangled."""

import contextlib
import copy
import gzip
import os
import pickle
import random

import pytest

import planner
from planner import explain, tune
from tests.support.snapshots import (
    as_modelled,
    entry,
    frames,
    segment,
    snapshot,
    training_run,
    written,
)
from tests.support.traces import MiB

ROUNDS = int(os.environ.get("PLANNER_EXAMPLES", "100"))
START = b"\x80\x04"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_global_is_refused_and_never_called(tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(planner.InputError, match="refused: the pickle names a Python global"):
        planner.load(written(tmp_path, snapshot([MakesAFolder()]), protocol))
    assert not (tmp_path / "made").exists()


def shared(**parts):
    return pickle.dumps(snapshot([]) | parts)


def long_name_in_many_frames():
    name = "x" * 1_000_000
    stack = [{"filename": name, "line": line} for line in range(5000)]
    return pickle.dumps(snapshot([entry("alloc", 0, 1, frames=stack)]))


BOMBS = {
    "declared length": (lambda: START + b"\x8d" + (2**62).to_bytes(8, "little"), "longer than"),
    "memo index": (lambda: START + b"]r\xff\xff\xff\x7f.", "memo index"),
    "unknown memo": (lambda: START + b"j\xff\xff\xff\x7f.", "refers to nothing"),
    "marks": (lambda: START + b"(" * 2_000_000, "nested too deeply"),
    "stack": (lambda: START + b"]" * 2_000_000, "nested too deeply"),
    "deep tuple": (lambda: START + b"})" + b"\x85" * 500_000 + b"Ns.", "not a PyTorch memory"),
    "circle": (lambda: START + b"]\x94h\x00a.", "expected a dictionary"),
    "shared traces": (
        lambda: shared(device_traces=[[entry("alloc", 0, 1)] * 5000] * 1000),
        "shared references",
    ),
    "shared blocks": (
        lambda: shared(
            segments=[segment(0, MiB) | {"blocks": segment(0, 1)["blocks"] * 9000}] * 9000
        ),
        "shared references",
    ),
    "wide entry": (
        lambda: shared(device_traces=[[dict.fromkeys(range(9000))] * 9000]),
        "more fields than the limit",
    ),
    "devices": (lambda: shared(device_traces=[[]] * 2000), "more devices than the limit"),
    "long name": (long_name_in_many_frames, "expands past the limit"),
    "gzipped": (lambda: gzip.compress(START + b"]\x940" * 20_000_000, 1), "expands past the limit"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_that_would_expand_hugely_is_refused(tmp_path, name):
    make, cause = BOMBS[name]
    (path := tmp_path / "bomb.pickle").write_bytes(make())
    with pytest.raises(planner.InputError, match=cause):
        planner.load(path)


def sample(settings):
    stacks = [frames(("train.py", n + 1, "step")) for n in range(3)]
    contents = as_modelled(training_run(24), settings, stack_of=lambda row: stacks[row % 3])
    entries = contents["device_traces"][0]
    entries.append({"action": "oom", "size": 9 * MiB, "device_free": 5})
    del entries[:9]
    return contents


def use(path):
    with contextlib.suppress(planner.PlannerError):
        planner.save(trace := planner.load(path), converted := path.with_suffix(".json"))
        assert planner.load(converted).digest == trace.digest
        planner.evaluate([trace], ["torch", "cupy"], replay="off")
    with contextlib.suppress(planner.PlannerError):
        shown = explain(path)
        parts = shown.live_bytes, shown.rounding_bytes, shown.pending_bytes, shown.stranded_bytes
        assert min(parts) >= 0
        assert sum(parts) == shown.reserved_bytes
        assert str(shown)


def test_mangled_bytes_give_a_result_or_a_message(tmp_path):
    draw, whole = random.Random(1), pickle.dumps(sample(""))
    for _ in range(2 * ROUNDS):
        data = bytearray(whole)
        for _ in range(draw.randint(1, 3)):
            at = draw.randrange(2, len(data))
            data[at : at + draw.choice([0, 1, 1, 1, 9])] = draw.randbytes(draw.choice([0, 1, 1, 1]))
        (path := tmp_path / "mangled.pickle").write_bytes(data)
        use(path)


@pytest.mark.parametrize("settings", ["", "expandable_segments:True", "max_split_size_mb:21"])
def test_mangled_values_give_a_result_or_a_message(tmp_path, settings):
    draw, whole = random.Random(2), sample(settings)
    actions = ["alloc", "free_completed", "segment_free", "segment_unmap", "segment_map", "oom"]
    for round_number in range(ROUNDS // 3):
        contents = copy.deepcopy(whole)
        rows = [*contents["device_traces"][0], *contents["segments"] * 4]
        rows += [block for each in contents["segments"] for block in each["blocks"]]
        for row in draw.sample(rows, draw.randint(1, 6)):
            key = draw.choice(list(row))
            values = [0, 1, 513, 3 * MiB, 2**57, draw.choice(rows).get(key, 7)]
            words = actions if key == "action" else ["small", "active_allocated"]
            if isinstance(row[key], str | int):
                row[key] = draw.choice(words if isinstance(row[key], str) else values)
        use(path := written(tmp_path, contents))
        if round_number % 10 == 0:
            with contextlib.suppress(planner.PlannerError):
                assert str(tune(planner.load(path), jobs=1))
