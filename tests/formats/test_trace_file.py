import gzip
import json
import re

import pytest
from hypothesis import given

import planner
from planner import InputError
from planner.formats import trace_file
from tests.support import generated
from tests.support.traces import TINY, tiny

TEXT = json.dumps(TINY, indent=1)


@given(generated.traces())
def test_saving_and_loading_loses_nothing(tmp_path_factory, trace):
    path = tmp_path_factory.mktemp("saved") / "trace.json.gz"
    planner.save(trace, path)
    loaded = planner.load(path)
    assert (loaded.digest, trace_file.encode(loaded)) == (trace.digest, trace_file.encode(trace))


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace('"tiny"', '"tiné"').encode("cp1252"),
        gzip.compress(TEXT.encode("utf-16")),
        json.dumps(TINY, sort_keys=True).encode(),
        TEXT.replace("4096", "4096.0").encode(),
        TEXT.replace("4096", '"4096"').encode(),
        TEXT.replace('"input"', '" Input"').encode(),
        json.dumps({**TINY, "source": {"loss": float("nan")}}).encode(),
        TEXT.replace("view_of", "viewOf").encode(),
        re.sub(r'"(\w+)":', lambda key: f'" {key[1].upper()}":', TEXT).encode(),
    ],
    ids=range(13),
)
def test_as_people_save_it(tmp_path, data):
    (tmp_path / "trace.txt").write_bytes(data)
    assert planner.load(tmp_path / "trace.txt").digest == tiny().digest


def test_numeric_ids(tmp_path):
    numbered = TEXT
    for number, name in enumerate(["x", "a", "b", "flat", "y"]):
        numbered = numbered.replace(f'"{name}"', str(number))
    (tmp_path / "t.json").write_text(numbered)
    trace = planner.load(tmp_path / "t.json")
    assert (list(trace.buffers.ids), trace.live_bytes) == (list("01234"), 5632)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "the file is empty"),
        (" \n", "the file is empty"),
        (TEXT[:200], "the JSON is cut off"),
        (TEXT.replace("512", "NaN"), "buffers[4].size: 'NaN' is not a plain whole number"),
        (TEXT.replace("512", "big"), "line 26, column 12: invalid JSON at 'big,'"),
        ("hello", "unknown format"),
        ('{"a": 1}', "unknown format"),
        (TEXT.replace("planner-trace", "planner-plan"), "expected 'planner-trace'"),
        (TEXT.replace('"version": 1', '"version": 2, "new": 1'), "version: 2 is not one that"),
        (TEXT.replace('"version": 1,', ""), '"version" is missing'),
        (TEXT.replace('"keep"', '"kep"'), "buffers[4]: unknown field 'kep'; did you mean 'keep'?"),
        (TEXT.replace('"cost": 700', '"cots": 700'), "ops[3]: unknown field 'cots'"),
        (TEXT.replace("512", '"4,096"'), "buffers[4].size: '4,096' is not a plain whole number"),
        (TEXT.replace("512", "1.5"), "buffers[4].size: 1.5 is not a plain whole number"),
        (TEXT.replace("512", "-512"), "buffers[4] ('y'): size -512 is negative"),
        (TEXT.replace("512", "9" * 30), "buffers[4] ('y'): size 9999"),
        (TEXT.replace("512", "true"), "buffers[4].size: expected int"),
        (TEXT.replace('"name": "tiny"', '"alignment": 0'), "alignment must be from 1"),
        (
            TEXT.replace('"name": "tiny"', f'"meta": {"[" * 10**5}{"]" * 10**5}'),
            "nested too deeply",
        ),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_names_itself_the_place_and_the_cause(tmp_path, text, message):
    path = tmp_path / "bad.json"
    path.write_text(text)
    with pytest.raises(InputError) as raised:
        planner.load(path)
    assert str(raised.value).startswith(f"{path}: ")
    assert message in str(raised.value)
