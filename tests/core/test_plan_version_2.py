"""Reordered first runs and transfers, in the verifier, the replay and the file."""

import json
import pickle
from collections import Counter
from dataclasses import asdict, replace
from random import Random

import pytest

import planner
from planner import InputError, InvalidPlanError
from planner.core.columns import column
from planner.core.schedule import Schedule, Transfer, transfer_table, transfers_in
from planner.execution.replay.replaying import try_replay
from planner.formats import plan_file
from tests.support import plans, reordering
from tests.support.plans import edited, lay_out
from tests.support.reordering import with_transfer
from tests.support.traces import op, trace_of

backends = pytest.mark.parametrize("backend", ["host", pytest.param("gpu", marks=pytest.mark.gpu)])

# Holding a copy for longer than it is used, or placing a spare one, damages no bytes.
HARMLESS = ("overlaps", "needs one placement", "exactly one placement", "empty lifetime")


def verdict(trace, plan):
    try:
        return asdict(planner.verify(trace, plan))
    except InvalidPlanError as error:
        return str(error)


def drawn_plans(seeds):
    for seed in seeds:
        rng, trace = Random(seed), reordering.program(seed)
        plan = lay_out(trace, reordering.schedule_for(trace, rng))
        yield trace, plan
        if isinstance(verdict(trace, plan), dict):
            yield from ((trace, reordering.mutated(plan, rng)) for _ in range(12))


def sends_a_fetched_copy(plan):
    """The rules in plain Python let a copy be sent in the instant that it is fetched back."""
    instants = Counter((t.buffer, t.start) for t in plan.transfers if t.start == t.end)
    return any(count > 1 for count in instants.values())


def fetches_after_the_last_step(plan):
    """They also let such a fetch land on a result, whose placement may end with the last step."""
    return any((t.to, t.start) == ("device", len(plan.schedule)) for t in plan.transfers)


def test_the_verifier_agrees_with_the_rules_in_plain_python():
    seen = Counter()
    for trace, plan in drawn_plans(range(500)):
        ours, theirs = verdict(trace, plan), plans.second_opinion(trace, plan)
        if isinstance(ours, dict):
            assert theirs is not None
            assert theirs == {name: ours[name] for name in theirs}
        elif theirs is not None:
            assert sends_a_fetched_copy(plan) or fetches_after_the_last_step(plan)
            assert "is not held until" in ours or "overlaps" in ours
        seen[theirs is not None, bool(plan.transfers), plan.reordered] += 1
    assert len(seen) == 8 and min(seen.values()) > 5


def test_the_replay_agrees_with_the_verifier():
    caught = 0
    for trace, plan in drawn_plans(range(500)):
        found = verdict(trace, plan)
        outcome = try_replay(trace, plan, "host", full_size=True)
        if isinstance(found, dict):
            assert outcome.ok, outcome.reason
        elif (
            not any(words in found for words in HARMLESS)
            and trace.buffers.size[trace.storage].all()
        ):
            assert not outcome.ok, found
            caught += 1
    assert caught > 200


def offloading():
    """`a` waits on the host while `big` is live. Each copy takes 100 ns."""
    sizes = {"a": 100, "b": 8, "big": 100, "c": 8, "d": 8, "y": 8}
    ops = [op("f", "", "a", 10), op("g", "a", "b", 70), op("h", "b", "big", 10)]
    ops += [op("i", "big", "c", 10), op("j", "c", "d", 95), op("k", "a d", "y", 10)]
    trace = trace_of([{"id": name, "size": size} for name, size in sizes.items()], ops)
    transfers = Transfer("a", "host", 1, 2), Transfer("a", "device", 4, 5)
    return trace, lay_out(trace, Schedule(trace.recorded_schedule, transfers, 10**9))


@backends
def test_the_figures_of_a_plan_that_offloads(backend):
    trace, plan = offloading()
    figures = planner.verify(trace, plan)
    assert (figures.live_bytes, figures.stall_cost, figures.host_bytes) == (116, 30 + 5, 100)
    assert planner.replay(trace, plan, backend, full_size=True).ok


@backends
@pytest.mark.parametrize("full_size", [False, True])
def test_a_copy_is_in_flight_from_its_start_to_its_end(backend, full_size):
    trace, plan = offloading()
    assert [p.buffer for p in plan.placements[:4]] == ["a", "a", "b", "big"]
    assert plan.offset[0] == plan.offset[3]
    reused_too_soon = edited(with_transfer(plan, 0, end=3), "end", 0, 3)
    read_too_soon = with_transfer(plan, 1, end=6)
    written_meanwhile = edited(plan, "offset", 5, plan.offset[1])
    fetched_too_soon = with_transfer(edited(plan, "start", 1, 1), 1, start=1)
    for damaged, message in [
        (reused_too_soon, "'a' holds the wrong bytes at step 3"),
        (read_too_soon, "'a' is read at step 5 .* in flight"),
        (written_meanwhile, "holds the wrong bytes"),
        (fetched_too_soon, "not yet on the host"),
    ]:
        assert isinstance(verdict(trace, damaged), str)
        with pytest.raises(InvalidPlanError, match=message):
            planner.replay(trace, damaged, backend, full_size=full_size)


def test_a_copy_cannot_be_its_own_origin():
    trace, _ = offloading()
    transfers = Transfer("a", "host", 4, 4), Transfer("a", "device", 4, 4)
    plan = lay_out(trace, Schedule(trace.recorded_schedule, transfers, 10**9))
    assert "is not held" in verdict(trace, edited(plan, "end", 0, 2))
    assert not try_replay(trace, edited(plan, "end", 0, 2), "host").ok


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"random": True}, {"random": True}, "changes places with another"),
        ({"random": True}, {"recomputable": False}, "changes places with another"),
        ({}, {"updates": ["w"]}, "an update or a reader of 'w'"),
        ({"updates": ["w"]}, {}, "an update or a reader of 'w'"),
    ],
)
def test_what_reordering_must_keep(first, second, message):
    buffers = [{"id": name, "size": 8} for name in "wab"]
    trace = trace_of(buffers, [op("f", "w", "a", **first), op("g", "w", "b", **second)])
    plan = lay_out(trace, [1, 0])
    assert message in verdict(trace, plan)
    assert not try_replay(trace, plan, "host").ok


def test_a_random_operator_may_be_repeated_and_passed_by_others():
    buffers = [{"id": name, "size": 8} for name in "wab"]
    trace = trace_of(buffers, [op("drop", "w", "a", 7, random=True), op("g", "w", "b")])
    plan = lay_out(trace, [1, 0, 0])
    assert planner.verify(trace, plan).recompute_cost == 7
    assert planner.replay(trace, plan, "host").ok


def test_the_file_has_the_lowest_version_that_holds_the_plan(tmp_path):
    trace, plan = offloading()
    planner.save(replace(plan, transfer_meta={1: "why"}), tmp_path / "plan.json")
    loaded = planner.load_plan(tmp_path / "plan.json")
    assert (loaded.version, loaded.transfers, loaded.transfer_meta) == (
        2,
        plan.transfers,
        {1: "why"},
    )
    assert planner.verify(trace, loaded) == planner.verify(trace, plan)

    plain = replace(lay_out(trace, Schedule(column([0, 1, 1, 2, 3, 4, 5]), (), 10**9)), version=2)
    document = json.loads(plan_file.encode(plain))
    assert document["version"] == 1
    assert not {"transfers", "link_bytes_per_second"} & set(document)


def test_transfers_need_the_speed_of_the_link(tmp_path):
    document = json.loads(plan_file.encode(offloading()[1]))
    del document["link_bytes_per_second"]
    (tmp_path / "plan.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match='"transfers" needs "link_bytes_per_second"'):
        planner.load_plan(tmp_path / "plan.json")


def test_a_csv_file_refuses_what_it_cannot_hold():
    with pytest.raises(InputError, match="cannot follow this plan, which copies buffers"):
        plan_file.encode_csv(*offloading())


def test_transfers_read_from_a_table_follow_their_names_into_another_trace():
    ids, table = ("a", "b"), [1, 0, 2, 3, 1, 1, 5, 6]
    transfers = transfers_in(column(table), ids)
    assert transfers == (Transfer("b", "host", 2, 3), Transfer("b", "device", 5, 6))
    assert transfer_table(transfers, ids).tolist() == table
    assert transfer_table(transfers, ("b", "a")).tolist() == [0, 0, 2, 3, 0, 1, 5, 6]
    assert transfer_table(pickle.loads(pickle.dumps(transfers)), ids).tolist() == table
