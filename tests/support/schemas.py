"""Derives the shipped JSON Schemas from the readers' own types. `make schemas` writes them."""

import json

import msgspec

from planner.core.tables import KINDS, PHASES
from planner.core.units import MAX_BYTES
from planner.formats import plan_file, trace_file
from tests.support.corpus import ROOT

FOLDER = ROOT / "planner/schemas"


def _schema(document, module):
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema |= msgspec.json.schema(document)
    header = schema["$defs"][document.__name__]["properties"]
    header["format"] = {"const": module.FORMAT}
    header["version"] = {"type": "integer", "minimum": 1, "maximum": module.VERSION}
    return schema


def derive():
    trace = _schema(trace_file.TraceDocument, trace_file)
    buffer = trace["$defs"]["BufferRecord"]
    buffer["anyOf"] = [{"required": ["size"]}, {"required": ["view_of"]}]
    buffer["properties"]["kind"]["enum"] = list(KINDS)
    buffer["properties"]["size"] |= {"minimum": 0, "maximum": MAX_BYTES}
    trace["$defs"]["OpRecord"]["properties"]["phase"]["enum"] = [*PHASES, None]
    return {"trace": trace, "plan": _schema(plan_file.PlanDocument, plan_file)}


if __name__ == "__main__":
    for name, schema in derive().items():
        (FOLDER / f"{name}.schema.json").write_text(json.dumps(schema, indent=1) + "\n")
