import pytest

import planner
from planner.passes import BatchModel
from planner.report.batch_search import largest_batch
from tests.support.cli import run
from tests.support.traces import GiB, op, spans, trace_of


def chain(batch, name="f", layers=6):
    """1000 bytes of weights, and a chain of 100 bytes a sample that is read again in reverse."""
    ids = [f"{kind}{i}" for kind in "ag" for i in range(layers)]
    buffers = [{"id": "w", "size": 1000}, *({"id": i, "size": 100 * batch} for i in ids)]
    ops = [op(name, f"a{i - 1}" if i else "w", f"a{i}", 5 + batch) for i in range(layers)]
    for i in reversed(range(layers)):
        ops.append(op("b", f"a{i} g{i + 1}" if i + 1 < layers else f"a{i}", f"g{i}", batch))
    return trace_of(buffers, ops)


def test_constant_linear_square_and_shrinking_sizes():
    def at(batch, scratch):
        sizes = [7, 3 * GiB * batch, 40 * (batch - 1), 4 * batch**2, scratch]
        return spans(*((size, 10 * batch, 20 * batch) for size in sizes))

    model = BatchModel({3: at(3, 500), 2: at(2, 900)})
    assert model.at(1000).buffers.size.tolist() == at(1000, 900).buffers.size.tolist()
    assert model.at(1).buffers.size.tolist() == at(1, 900).buffers.size.tolist()
    assert model.at(3).buffers.size.tolist() == at(3, 500).buffers.size.tolist()
    with pytest.raises(planner.InputError, match="overflow"):
        model.at(2**40)


def test_costs_scale_too():
    assert BatchModel({2: chain(2), 4: chain(4)}).at(9).digest == chain(9).digest


@pytest.mark.parametrize(
    ("recordings", "cause"),
    [
        ({2: chain(2), 4: chain(4, "g")}, "operator 0 is 'f' in one and 'g' in the other"),
        ({2: chain(2), 4: spans((1, 0, 1))}, "one has 12 operators and the other 0"),
        ({2: spans((1, 0, 2), (1, 1, 3)), 4: spans((2, 0, 3), (2, 1, 2))}, "in its lifetime"),
        ({2: chain(4), 4: chain(2)}, "in the order of the recordings"),
        ({2: chain(2)}, "two different"),
        ({0: chain(1), 2: chain(2)}, "from 1 up"),
    ],
)
def test_refusals(recordings, cause):
    with pytest.raises(planner.InputError, match=cause):
        BatchModel(recordings)


@pytest.mark.parametrize("name", ["mlp", "resnet", "rnn", "gpt"])
def test_a_third_recording_is_predicted_to_the_byte(record, name):
    predicted = BatchModel({n: record(name, n) for n in (4, 6)}).at(512)
    real = record(name, 512)
    assert predicted.buffers.size.tolist() == real.buffers.size.tolist()
    assert predicted.live_bytes == real.live_bytes


def fits(trace, strategy, budget):
    try:
        return bool(planner.solve(trace, strategy, budget))
    except planner.BudgetError:
        return False


@pytest.mark.parametrize("strategy", ["naive", "sharing", "first-fit", "pool-stack", "pack", "dtr"])
@pytest.mark.parametrize("budget", [1200, 2200, 15_000])
def test_the_largest_batch_agrees_with_trying_each(strategy, budget):
    [found] = largest_batch(BatchModel({2: chain(2), 4: chain(4)}), budget, strategy)
    fitting = [batch for batch in range(1, 60) if fits(chain(batch), strategy, budget)]
    assert found.batch == max(fitting, default=None)
    assert found.peak_bytes <= budget if fitting else "at batch 1" in found.reason


@pytest.fixture
def files(tmp_path):
    for batch in (2, 4):
        planner.save(chain(batch), tmp_path / f"{batch}.json")
    return [tmp_path / "4.json", tmp_path / "2.json", "--sizes", "4,2"]


def test_the_command_finds_the_largest_batch(files):
    result = run("batch", *files, "--budget", 15_000, "--json")
    found = {entry["strategy"]: entry["batch"] for entry in result.json["results"]}
    assert (result.status, found["naive"], found["pack"]) == (0, 11, 20)
    assert found["remat"] > 20
    assert "pack 20 14.65 KiB" in " ".join(run("batch", *files, "--budget", 15_000).stdout.split())
    assert run("batch", *files, "--budget", 10).status == 1


def test_the_command_saves_a_predicted_trace(files, tmp_path):
    result = run("batch", *files, "--at", 10, "-o", tmp_path / "10.json")
    assert "At batch 10: live peak 7.81 KiB" in result.stdout
    assert planner.load(tmp_path / "10.json").digest == chain(10).digest


def test_the_command_explains_misuse(files):
    for extra, cause in [
        ([], "--budget"),
        (["--budget", "50%"], "not a size"),
        (["--sizes", "4", "--at", 1], "two batch sizes"),
        (["--sizes", "4,4", "--at", 1], "two different"),
        (["--budget", 1, "-o", "x"], "needs --at"),
        (["--at", 1, "-o", files[0]], "overwrite"),
    ]:
        result = run("batch", *files, *extra)
        assert (result.status, cause in result.stderr) == (2, True)
