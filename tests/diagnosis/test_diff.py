import pytest
from hypothesis import given, settings

import planner
from tests.support import cli, generated
from tests.support.reports import layered
from tests.support.snapshots import entry, frames, freed, loaded, segment, snapshot, written
from tests.support.traces import MiB


def rows(changes, field):
    return [(getattr(change, field), change.growth_bytes // MiB) for change in changes]


def test_growth_is_traced_to_its_line_module_and_kind():
    found = planner.diff(layered(), layered(size=3 * MiB))
    assert found.growth_bytes == 16 * MiB
    assert rows(found.changes, "module") == [(f"layers.{n}.mlp", 2) for n in range(8)]
    assert rows(found.by_line, "line") == [("net.py:7", 16)]
    assert rows(found.by_module, "module") == [("layers.*.mlp", 16)]
    assert rows(found.by_kind, "kind") == [("activation", 16)]
    assert planner.diff(layered(size=3 * MiB), layered()).growth_bytes == -16 * MiB


@settings(max_examples=30)
@given(generated.traces(), generated.traces())
def test_every_list_sums_to_the_growth(before, after):
    found = planner.diff(before, after)
    assert found.growth_bytes == after.live_bytes - before.live_bytes
    for changes in found.changes, found.by_line, found.by_module, found.by_kind:
        sizes = [change.growth_bytes for change in changes]
        assert (sum(sizes), sizes) == (found.growth_bytes, sorted(sizes, key=abs, reverse=True))


def holding(tmp_path, *blocks):
    """From (file, line, MiB)."""
    entries = [
        entry("alloc", 100 * MiB * n, size * MiB, frames=frames((file, line, "step")))
        for n, (file, line, size) in enumerate(blocks)
    ]
    for n, (*_, size) in enumerate(blocks):
        entries += freed(100 * MiB * n, size * MiB)
    return loaded(tmp_path, entries)


def test_a_line_that_only_moved_is_no_change(tmp_path):
    before = holding(tmp_path, ("/old/a.py", 5, 10), ("/old/a.py", 9, 50), ("/old/b.py", 1, 7))
    after = holding(tmp_path, ("/new/a.py", 5, 12), ("/new/a.py", 11, 50), ("/new/b.py", 1, 1))
    assert rows(planner.diff(before, after).changes, "line") == [
        ("/new/b.py:1 (step)", -6),
        ("/new/a.py:5 (step)", 2),
    ]


def test_the_command_takes_a_snapshot_with_no_history(tmp_path):
    planner.save(layered(), tmp_path / "a.json")
    path = written(tmp_path, snapshot([], [segment(0, 20 * MiB, [(0, 14 * MiB)])]))
    text, as_json = (cli.run("diff", tmp_path / "a.json", path, *more) for more in ([], ["--json"]))
    assert (text.status, as_json.json["growth_bytes"]) == (0, 4 * MiB)
    assert text.stdout.startswith("The live peak grew by 4.00 MiB (+40.0%)")
    assert "different recorders" in text.stdout
    assert as_json.json == planner.diff(tmp_path / "a.json", path).to_dict()


@pytest.mark.parametrize("top", [1, 20])
def test_rows_that_are_left_out_are_summed(tmp_path, top):
    planner.save(holding(tmp_path, ("a.py", 1, 1)), tmp_path / "a.json")
    planner.save(holding(tmp_path, *(("a.py", n, n + 1) for n in (1, 2, 3))), tmp_path / "b.json")
    shown = " ".join(
        cli.run("diff", tmp_path / "a.json", tmp_path / "b.json", "--top", top).stdout.split()
    )
    assert ("+4.00 MiB 1.00 MiB 5.00 MiB the other 2" in shown) == (top == 1)
