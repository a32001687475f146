import json

import pytest

import planner
from planner import InputError
from planner.formats import trace_file
from tests.support import corpus
from tests.support.samples import DTR_LOG


def test_names_tensors_and_storages(tmp_path):
    (tmp_path / "step.log").write_text(DTR_LOG)
    document = json.loads(trace_file.encode(planner.load(tmp_path / "step.log")))
    assert document["buffers"] == [
        {"id": "w", "size": 100, "keep": True},
        {"id": "a", "size": 1000, "kind": "activation", "end": 3},
        {"id": "v", "view_of": "a"},
        {"id": "late", "size": 4, "start": 2},
        {"id": "v#1", "size": 1000, "kind": "gradient", "keep": True},
    ]
    assert document["ops"][2] == {
        "name": "add_",
        "inputs": ["v", "late"],
        "outputs": ["v#1"],
        "cost": 7,
    }


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('["w"]', '["u"]', "line 5: 'u' is used before it is defined"),
        ('"1000"', '"-1000"', "line 6: MEMORY -1000 is negative"),
        ('"ALIAS":"0"', '"ALIAS":"3"', "line 10: there is no argument 3"),
        ('"COPY"', '"MOVE"', "line 11: unexpected instruction 'MOVE'"),
        (DTR_LOG[DTR_LOG.index('{"INSTRUCTION":"ALIAS"') :], "", "line 6: the log is cut off"),
        (DTR_LOG[-30:], "", "the JSON is cut off"),
    ],
    ids=range(6),
)
def test_a_bad_line_is_named(tmp_path, old, new, message):
    (tmp_path / "step.log").write_text(DTR_LOG.replace(old, new, 1))
    with pytest.raises(InputError, match=message):
        planner.load(tmp_path / "step.log")


@pytest.mark.parametrize("name", corpus.files("dtr"))
def test_published_logs(name):
    trace, expected = corpus.load(name), corpus.EXPECTED[name]
    found = {"ops": len(trace.ops), "cost": trace.cost, "live_bytes": trace.live_bytes}
    assert found == {key: expected[key] for key in found}
