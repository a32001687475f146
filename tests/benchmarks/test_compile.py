"""The race of `planner.compile` against its rivals, which `make gpu` runs at full size."""

from functools import partial

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from tests.gpu_run import contenders, measuring, standings  # noqa: E402
from tests.gpu_run.race import Race  # noqa: E402
from tests.stand_in.fixture import uses_real_gpu  # noqa: E402
from traces.workloads import Training  # noqa: E402

GiB = 2**30


def scripted(calls, planned):
    """In place of a GPU. A rival takes 8 GiB and 120 ms, and the plain step 16 GiB and 100 ms."""

    def call(function, *args, **options):
        if function is measuring.device_name:
            return "NVIDIA A100"
        if function is measuring.link_speeds:
            return {"both": 40 * 10**9}
        calls.append((args[1], options["cap"]))
        peak, seconds = (16 * GiB, 0.1) if args[1] is contenders.plain else (8 * GiB, 0.12)
        entry = dict.fromkeys(("steady_peak", "process_peak", "reserved"), peak)
        entry |= {"flops": 100, "seconds": seconds, "overhead": None}
        return entry | planned() if options["cap"] else entry

    return partial(Race, call, tiny=False, backend="inductor", on_gpu=True)


def test_each_rivals_peak_is_a_budget_and_a_second_run_measures_nothing(tmp_path):
    calls = []
    start = scripted(calls, lambda: {"seconds": 0.11, "flops": 105, "overhead": 0.07})
    for _ in range(2):
        race = start(tmp_path / "race.json")
        race.run("gpt2", ["checkpointing", "offloading"])
    assert [(set_up.args, cap) for set_up, cap in calls if cap] == [
        ((8 * GiB, None), 8.4 * GiB),
        ((8 * GiB, 40 * 10**9), 8.4 * GiB),
    ]
    assert "| 5.0% | 110.0 ms | 10.0% | 7.0% | -3.0 points |" in standings.table(race.results)
    assert standings.misses(race.results) == []


def run_out_of_memory():
    raise torch.OutOfMemoryError("no room")


@pytest.mark.parametrize(
    ("against", "planned", "miss"),
    [
        ("checkpointing", dict, "no faster than that rival"),
        ("checkpointing", lambda: {"process_peak": 8 * GiB + 1}, "1 bytes over its budget"),
        ("checkpointing", run_out_of_memory, "OutOfMemoryError: no room"),
        ("half", dict, "1.20 times as long"),
    ],
)
def test_a_missed_target_is_named(against, planned, miss):
    race = scripted([], planned)(None)
    race.run("gpt2", [against])
    [found] = standings.misses(race.results)
    assert miss in found
    assert against in standings.table(race.results)


def loss_and_gradients(set_up):
    training = Training("llama", "cuda", tiny=True)
    training.model.float()
    set_up(training, "eager")
    (loss := training.forward(**training.batch).loss).backward()
    return loss.item(), [weight.grad.cpu() for weight in training.model.parameters()]


@pytest.mark.slow
def test_the_offloading_rival_trains_the_same_model(on_stand_in):
    outcomes = [
        on_stand_in(loss_and_gradients, s) for s in (contenders.offloading, contenders.plain)
    ]
    torch.testing.assert_close(*outcomes, atol=1e-5, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(uses_real_gpu(), reason="a GPU runs the race itself")
def test_checkpointing_is_found_to_repeat_the_forward_pass_of_the_blocks(on_stand_in):
    options = {"tiny": True, "backend": "aot_eager", "link": 25 * 10**9, "dry": True}
    plain, checkpointing, offloading = (
        on_stand_in(measuring.measure, "llama", set_up, **options)
        for set_up in (contenders.plain, contenders.checkpointing, contenders.offloading)
    )
    tokens, block, head = 512, 64 * (2 * 64 + 2 * 32 + 3 * 256), 64 * 2000
    attention = tokens * 256 * 64
    assert plain["flops"] == pytest.approx(
        6 * tokens * (4 * block + head) + 4 * 14 * attention, rel=0.001
    )
    unneeded = 3 * 2 * tokens * 256 * 64  # a block's last product, where the next keeps its result
    repeated = 4 * (2 * tokens * block + 4 * attention) - unneeded
    assert checkpointing["flops"] - plain["flops"] == repeated
    assert plain["seconds"] < checkpointing["seconds"] < offloading["seconds"]
    assert plain["steady_peak"] > checkpointing["steady_peak"] > offloading["steady_peak"]
