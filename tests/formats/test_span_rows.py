"""Reading in batches gives what the general reader gives, wherever the cuts fall."""

import json

import msgspec
import pytest

import planner
from planner.formats.span_rows import read_spans

ROWS = 3000  # several batches


def spans(name="b{}".format):
    return [{"id": name(i), "size": 7 * i + 1, "start": i, "end": i + 3} for i in range(ROWS)]


def load(tmp_path, rows):
    path = tmp_path / "trace.json"
    path.write_text(json.dumps({"format": "planner-trace", "version": 1, "buffers": rows}))
    return planner.load(path).buffers


def rows_of(buffers):
    columns = buffers.ids, buffers.size.tolist(), buffers.start.tolist(), buffers.end.tolist()
    fields = "id", "size", "start", "end"
    return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_any_layout_is_read_in_batches(layout):
    assert rows_of(read_spans(msgspec.Raw(json.dumps(spans(), **layout)))) == spans()


def test_ids_that_look_like_the_gap_between_rows(tmp_path):
    rows = spans(lambda i: "},{" * 40 + str(i))
    assert rows_of(load(tmp_path, rows)) == rows


def test_a_field_that_only_the_last_row_has(tmp_path):
    rows = spans()
    rows[-1]["alignment"] = 64
    assert load(tmp_path, rows).alignment.tolist() == [1] * (ROWS - 1) + [64]


def test_negative_times(tmp_path):
    rows = spans()
    rows[-1]["start"] = -5
    assert rows_of(load(tmp_path, rows)) == rows


@pytest.mark.parametrize(("size", "cause"), [(-1, "negative"), (2**63, "overflows")])
def test_a_late_fault_names_its_row(tmp_path, size, cause):
    rows = spans()
    rows[-1]["size"] = size
    with pytest.raises(planner.InputError, match=rf"buffers\[{ROWS - 1}\].*{cause}"):
        load(tmp_path, rows)
