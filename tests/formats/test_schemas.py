import json
from importlib.resources import files

import pytest
from hypothesis import given, settings

import planner
from planner.formats import plan_file, trace_file
from tests.support import generated, schemas
from tests.support.traces import TINY

jsonschema = pytest.importorskip("jsonschema")


def shipped(name):
    return json.loads((files("planner") / f"schemas/{name}.schema.json").read_text())


@pytest.mark.parametrize("name", ["trace", "plan"])
def test_the_shipped_schema_is_current(name):
    assert shipped(name).get("$defs").keys() == schemas.derive()[name]["$defs"].keys()
    assert fields(shipped(name)) == fields(schemas.derive()[name]), "run `make schemas`"


def fields(schema):
    """Wording differs between msgspec's releases; names and requirements must not."""
    return {
        name: (sorted(kind.get("properties", [])), kind.get("required"))
        for name, kind in schema["$defs"].items()
    }


@settings(max_examples=15)
@given(generated.traces())
def test_what_we_write_validates(trace):
    jsonschema.validate(json.loads(trace_file.encode(trace)), shipped("trace"))
    jsonschema.validate(json.loads(plan_file.encode(planner.solve(trace))), shipped("plan"))


@pytest.mark.parametrize(
    "buffer", [{"id": "a"}, {"id": "a", "size": -1}, {"id": "a", "size": 1, "knid": "input"}]
)
def test_a_wrong_buffer_does_not(buffer):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**TINY, "buffers": [buffer]}, shipped("trace"))
