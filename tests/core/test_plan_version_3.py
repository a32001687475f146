"""Sources that live on the host, in the verifier, the replay and the file."""

import json
from collections import Counter
from dataclasses import replace
from random import Random

import pytest

import planner
from planner import InputError, InvalidPlanError
from planner.core.schedule import Schedule, Transfer
from planner.execution.replay.replaying import try_replay
from planner.formats import plan_file
from planner.strategies.placement.pack import pack_schedule
from planner.strategies.recompute.fitting import live_bytes
from planner.strategies.solving import make_request
from tests.core.test_plan_version_2 import (
    HARMLESS,
    backends,
    fetches_after_the_last_step,
    sends_a_fetched_copy,
    verdict,
)
from tests.support import plans, reordering
from tests.support.plans import edited, lay_out
from tests.support.reordering import with_transfer
from tests.support.traces import op, trace_of

FETCH, SEND = "device", "host"


def streaming(**weight):
    """`w` is used, updated and used again, and makes way for `big` in between."""
    buffers = [{"id": "w", "size": 100, **weight}, {"id": "idle", "size": 50}]
    buffers += [
        {"id": name, "size": 100 if name == "big" else 8} for name in ("a", "big", "b", "y")
    ]
    ops = [op("f", "w", "a", 10), op("step", "w a", "", 10, updates=["w"]), op("g", "a", "big", 10)]
    ops += [op("h", "big", "b", 10), op("k", "w b", "y", 10)]
    trace = trace_of(buffers, ops)
    transfers = Transfer("w", FETCH, 0, 0), Transfer("w", SEND, 2, 2), Transfer("w", FETCH, 4, 4)
    return trace, Schedule(trace.recorded_schedule, transfers, 10**9, on_host=("w", "idle"))


@backends
@pytest.mark.parametrize("full_size", [False, True])
def test_the_figures_of_a_plan_with_sources_on_the_host(backend, full_size):
    trace, schedule = streaming(keep=True)
    request = make_request(trace)
    plan = pack_schedule(request, schedule).plan
    assert (plan.version, plan.on_host) == (3, ("w", "idle"))
    assert [(p.start, p.end) for p in plan.placements if p.buffer == "w"] == [(0, 2), (4, 5)]
    figures = planner.verify(trace, plan)
    assert figures.peak_bytes == figures.live_bytes == live_bytes(request, schedule) == 116
    assert (figures.stall_cost, figures.host_bytes) == (300, 150)
    assert planner.replay(trace, plan, backend, full_size=full_size).ok


def with_transfers(*transfers):
    trace, schedule = streaming()
    return lay_out(trace, replace(schedule, transfers=tuple(Transfer("w", *t) for t in transfers)))


DAMAGE = {
    "a stale copy": (
        lambda: with_transfers((FETCH, 0, 0), (FETCH, 4, 4)),
        "the update of 'w' at step 1 .* is lost",
        "the host's copy is stale",
    ),
    "a lost update": (
        lambda: with_transfers((FETCH, 0, 0)),
        "the update of 'w' at step 1 .* is lost",
        "an update of 'w' is lost",
    ),
    "a send before the update": (
        lambda: with_transfers((FETCH, 0, 0), (SEND, 1, 1)),
        "the update of 'w' at step 1 .* is lost",
        "an update of 'w' is lost",
    ),
    "an update in flight": (
        lambda: with_transfers((FETCH, 0, 0), (SEND, 1, 2), (SEND, 2, 3)),
        "updates 'w' while it is being sent",
        "'w' holds the wrong bytes at step 2",
    ),
    "two copies": (
        lambda: edited(with_transfers((FETCH, 0, 0), (SEND, 2, 2), (FETCH, 4, 4)), "end", 0, 5),
        "two copies on the device",
        "another copy is on the device",
    ),
    "a placement with no fetch": (
        lambda: replace(
            with_transfers((FETCH, 0, 0), (SEND, 2, 2), (FETCH, 4, 4)),
            transfers=streaming()[1].transfers[:2],
        ),
        "without a fetch",
        "nothing fills its placement",
    ),
    "a read in flight": (
        lambda: with_transfer(with_transfers((FETCH, 0, 0), (SEND, 2, 2)), 0, end=1),
        "reads 'w', which is not in memory",
        "in flight",
    ),
}


@backends
@pytest.mark.parametrize("full_size", [False, True])
@pytest.mark.parametrize("damage", DAMAGE)
def test_the_verifier_and_the_replay_both_catch(damage, full_size, backend):
    (trace, _), (make, broken_rule, failure) = streaming(), DAMAGE[damage]
    with pytest.raises(InvalidPlanError, match=broken_rule):
        planner.verify(trace, make())
    with pytest.raises(InvalidPlanError, match=failure):
        planner.replay(trace, make(), backend, full_size=full_size)


@pytest.mark.parametrize("fields", [{"external": True}, {"offset": 0}, {"end": 1}, {"start": 1}])
def test_which_sources_cannot_live_on_the_host(fields):
    buffers = [{"id": "s", "size": 8, **fields}, {"id": "a", "size": 8}]
    trace = trace_of(buffers, [op("f", "", "a"), op("g", "a", "")])
    for name in "sa":
        plan = replace(lay_out(trace), version=3, on_host=(name,))
        assert "cannot live on the host" in verdict(trace, plan)
        assert not try_replay(trace, plan, "host").ok
    assert "is not in the trace" in verdict(trace, replace(plan, on_host=("t",)))


def drawn_plans(seeds):
    for seed in seeds:
        rng, trace = Random(seed), reordering.program(seed, 10, weights=3)
        schedule = reordering.schedule_for(trace, rng)
        plan = lay_out(trace, reordering.with_sources_on_host(trace, schedule, rng))
        yield trace, plan
        if isinstance(verdict(trace, plan), dict):
            yield from ((trace, reordering.mutated(plan, rng)) for _ in range(20))


def test_the_verifier_agrees_with_the_rules_in_plain_python():
    seen = Counter()
    for trace, plan in drawn_plans(range(600)):
        ours, theirs = verdict(trace, plan), plans.second_opinion(trace, plan)
        if isinstance(ours, dict):
            assert theirs is not None
            assert theirs == {name: ours[name] for name in theirs}
        elif theirs is not None:  # only over computed storages, as in version 2
            assert sends_a_fetched_copy(plan) or fetches_after_the_last_step(plan)
            assert "is not held until" in ours or "overlaps" in ours
        rules = ("is lost", "being sent", "two copies", "without a fetch", "cannot live")
        seen.update([rule for rule in rules if rule in ours], valid=isinstance(ours, dict))
    assert len(seen) == 6 and seen["valid"] > 500, seen


@pytest.mark.parametrize("full_size", [False, True])
def test_the_replay_agrees_with_the_verifier(full_size):
    caught = 0
    for trace, plan in drawn_plans(range(600)):
        found = verdict(trace, plan)
        outcome = try_replay(trace, plan, "host", full_size=full_size)
        if isinstance(found, dict):
            assert outcome.ok, outcome.reason
        elif (
            not any(words in found for words in HARMLESS)
            and trace.buffers.size[trace.storage].all()
        ):
            assert not outcome.ok, found
            caught += 1
    assert caught > 500


def test_only_a_plan_with_sources_on_the_host_is_written_as_version_3(tmp_path):
    trace, schedule = streaming()
    plan = lay_out(trace, schedule)
    planner.save(plan, tmp_path / "plan.json")
    loaded = planner.load_plan(tmp_path / "plan.json")
    assert (loaded.version, loaded.on_host) == (3, ("w", "idle"))
    assert planner.verify(trace, loaded) == planner.verify(trace, plan)

    document = json.loads(plan_file.encode(replace(lay_out(trace), version=3)))
    assert document["version"] == 1 and "on_host" not in document


def test_a_source_may_stay_on_the_host_with_no_transfer_at_all():
    trace, _ = streaming()
    plan = lay_out(trace, Schedule(trace.recorded_schedule, on_host=("idle",)))
    assert (plan.version, planner.verify(trace, plan).host_bytes) == (3, 50)
    with pytest.raises(InputError, match="plan version 3"):
        plan_file.encode_csv(trace, plan)
