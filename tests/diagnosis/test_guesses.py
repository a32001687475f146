"""A verdict holds without a guess, and blames only the user's code."""

from pathlib import Path

import pytest

import planner
from tests.support.snapshots import entry, frames, freed, loaded, segment
from tests.support.traces import MiB

H100 = Path(__file__).parents[1] / "fixtures/h100"


@pytest.mark.parametrize(
    "name", ["expandable-training@1854", "collection-training@2000", "split-training@2000"]
)
def test_what_tune_finds_also_holds_at_the_capacity_that_the_run_had(name):
    trace, real = planner.load(H100 / f"{name}.pickle.gz"), int(name.partition("@")[2]) * MiB
    guessed, told = planner.tune(trace), planner.tune(trace, capacity=real)
    assert guessed.capacity_bytes <= real <= guessed.most_capacity_bytes
    assert guessed.best.survives in (None, told.best.survives)
    assert guessed.saving_bytes <= told.saving_bytes + 20 * MiB  # a segment


def with_a_graphs_pool(folder, fails):
    pool = {"stream": 7, "pool_id": (0, 1)}
    entries = [entry(action, 0, 40 * MiB) for action in ("segment_alloc", "alloc")]
    entries += [entry("segment_alloc", 64 * MiB, 50 * MiB, **pool)]
    entries += [entry("alloc", 64 * MiB, 50 * MiB, **pool), *freed(64 * MiB, 50 * MiB, **pool)]
    if fails:
        entries.append({"action": "oom", "size": 20 * MiB, "device_free": 10 * MiB})
    else:
        entries += [entry(action, 128 * MiB, 50 * MiB) for action in ("segment_alloc", "alloc")]
    segments = [segment(0, 40 * MiB, [(0, 40 * MiB)])]
    segments += [segment(64 * MiB, 50 * MiB, stream=7, segment_pool_id=(0, 1))]
    segments += [] if fails else [segment(128 * MiB, 50 * MiB, [(128 * MiB, 50 * MiB)])]
    return planner.explain(loaded(folder, entries, segments))


def test_a_private_pool_is_no_fragmentation_and_no_plan_can_use_it(tmp_path):
    failed = with_a_graphs_pool(tmp_path, fails=True)
    assert (failed.failed_request.cause, failed.private_pool_bytes) == ("private pool", 50 * MiB)
    assert (failed.remedies[1].peak_bytes, failed.remedies[1].fits) == (110 * MiB, False)
    whole = with_a_graphs_pool(tmp_path, fails=False)
    assert whole.verdict.startswith("Private pools")
    assert whole.remedies[1].saving_bytes == 0


@pytest.mark.parametrize(
    "outermost",
    [
        ("../sysdeps/unix/sysv/linux/x86_64/clone.S", 100, "__clone"),
        ("/usr/include/c++/12/thread", 200, "run"),
        ("python/ray/_raylet.pyx", 9, "execute_task"),
        ("/home/u/venv/bin/torchrun", 8, "<module>"),
        ("/home/u/.cache/huggingface/modules/transformers_modules/m/model.py", 5, "forward"),
        ("<string>", 4, "__init__"),
    ],
)
def test_code_that_the_user_did_not_write_is_not_taken_for_theirs(tmp_path, outermost):
    stack = frames(("/env/site-packages/trl/trainer.py", 7, "step"), outermost)
    entries = [entry(action, 0, 20 * MiB, frames=stack) for action in ("segment_alloc", "alloc")]
    trace = loaded(tmp_path, entries, [segment(0, 20 * MiB, [(0, 20 * MiB)])])
    assert planner.explain(trace).holders[0].source == "trl/trainer.py:7 (step)"


@pytest.mark.parametrize("turns", [3, 4, 7])
@pytest.mark.parametrize("leaks", [False, True])
def test_warming_up_is_no_growth_but_a_leak_is(tmp_path, turns, leaks):
    """Each turn makes a new result while the last one is still held, and then drops that."""
    size, entries = 20 * MiB, []
    for turn in range(turns):
        at, made = (turn if leaks else turn % 2) * size, frames(("/run.py", 3, "main"))
        entries += [entry("segment_alloc", at, size)] if leaks or turn < 2 else []
        entries.append(entry("alloc", at, size, frames=made))
        entries += freed(size - at, size) if turn and not leaks else []
    held = range(turns) if leaks else [(turns - 1) % 2]
    segments = [
        segment(n * size, size, [(n * size, size)] * (n in held))
        for n in range(turns if leaks else 2)
    ]
    growth = planner.explain(loaded(tmp_path, entries, segments)).growth
    rates = growth.held_bytes_per_iteration, growth.peak_bytes_per_iteration
    assert (*rates, growth.reserved_bytes_per_iteration) == (size * leaks,) * 3
