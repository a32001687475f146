import sys
import textwrap
from pathlib import Path

import pytest

import planner
from planner.core.records import buffer_records
from tests.support.cli import run
from tests.support.fake_pool import fake_pool

TRAINING = """
import sys
import torch

network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8))
optimizer = torch.optim.Adam(network.parameters())
schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)

def train(x):
    optimizer.zero_grad()
    loss = network(x).square().mean()
    loss.backward()
    optimizer.step()
    schedule.step()
    return loss

if __name__ == "__main__":
    for step in range(5):
        try:
            print(f"loss {train(torch.randn(int(sys.argv[1]), 64)):.2f}")
        except Exception:
            sys.exit("something was caught")
"""


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def record(source, *options):
        Path("script.py").write_text(textwrap.dedent(source))
        return run("record", "script.py", "-o", "out.json", *options)

    return record


def count(name):
    return list(planner.load("out.json").ops.names).count(name)


def test_a_whole_script(record):
    before = sys.argv, list(sys.path), sys.modules["__main__"]
    result = record(TRAINING, "--", 32)
    assert (result.status, result.stdout.count("loss"), count("tanh")) == (0, 5, 5)
    assert "out.json" in result.stderr
    assert (sys.argv, sys.path, sys.modules["__main__"]) == before


@pytest.mark.parametrize("end", [None, "optimizer", "backward", "forward", "train", "18"])
def test_skipping_and_stopping(record, end):
    where = ["--step-end", end] if end else []
    result = record(TRAINING, "--skip", 2, "--steps", 2, *where, "--", 32)
    assert (result.status, count("tanh"), count("tanh_backward"), count("uniform_")) == (0, 2, 2, 0)
    assert result.stdout.count("loss") in (3, 4)
    state = [b for b in buffer_records(planner.load("out.json").buffers) if b.size == 64 * 64 * 4]
    assert sum(b.kind == "optimizer-state" and b.end is None for b in state) >= 2


def test_a_script_with_no_optimizer_steps_at_each_inference(record):
    source = """
    import torch
    network = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.Tanh())
    with torch.no_grad():
        while True:
            network(torch.ones(4, 64))
    """
    assert record(source, "--skip", 1, "--steps", 3).status == 0
    assert count("tanh") == 3


def test_fake_tensors_record_what_could_not_run(record):
    result = record(TRAINING, "--fake", "--skip", 1, "--steps", 1, "--", 2**32)
    trace = planner.load("out.json")
    assert trace.live_bytes > 2**40
    assert trace.source["costs"] == "estimated"
    assert "read values from fake tensors" in result.stderr


def test_a_gpu_script_runs_on_fake_tensors_anywhere(record):
    source = """
    import torch
    network = torch.nn.Linear(1024, 1024).cuda().to(torch.bfloat16)
    x = torch.ones(8, 1024, device="cuda", dtype=torch.bfloat16)
    for _ in range(2):
        network(x.to("cuda:0")).sum().backward()
        assert x.float().cpu().numpy().shape == (8, 1024)
    """
    assert record(source, "--fake", "--skip", 1).status == 0
    assert planner.load("out.json").device == "cuda:0"
    sizes = [
        b.size for b in buffer_records(planner.load("out.json").buffers) if b.kind == "parameter"
    ]
    assert sorted(sizes) == [2048, 2 * 1024**2]


CUPY = """
import cupy
weights = cupy.empty(1000, "u1")
for step in range(5):
    scratch = cupy.empty(4096 + step, "u1")
    del scratch
"""


def test_a_cupy_script_steps_at_each_turn_of_its_loop(record):
    with fake_pool():
        result = record(CUPY, "--skip", 1, "--steps", 2)
    assert "loop on line 4" in result.stderr
    assert planner.load("out.json").buffers.size.tolist() == [4097, 4098]


@pytest.mark.gpu
def test_a_cupy_script_on_a_gpu(record):
    assert record(CUPY).status == 0
    assert planner.load("out.json").live_bytes == 1000 + 4100


def test_a_script_with_loader_processes(record):
    source = """
    import torch
    network = torch.nn.Linear(64, 64)
    for x in torch.utils.data.DataLoader(torch.ones(16, 64), batch_size=4, num_workers=1):
        network(x).sum().backward()
    """
    assert record(source, "--skip", 1, "--steps", 2).status == 0
    assert count("addmm") == 2


def test_a_short_script_is_noted(record):
    assert "after 4 of the 9 steps" in record(TRAINING, "--skip", 1, "--steps", 9, "--", 4).stderr


def test_the_output_is_where_it_was_asked_for(record):
    Path("elsewhere").mkdir()
    record("import os, sys, torch; os.chdir('elsewhere'); torch.ones(9); sys.exit(0)")
    assert Path("../out.json").exists()


@pytest.mark.parametrize(
    ("source", "options", "cause"),
    [
        ("import torch\n1 / 0", [], "script.py: line 2: the script raised ZeroDivisionError"),
        ("def (", [], "not a Python script"),
        ("raise SystemExit(3)", [], "exited with 3"),
        ("", [], "no PyTorch operator ran"),
        (TRAINING, ["--skip", 7, "--", 4], "it ran 5 steps, so skipping 7 leaves none"),
        (TRAINING, ["--steps", 1, "--step-end", "trian"], "did you mean 'train'"),
        (TRAINING, ["--steps", 1, "--step-end", "4"], "no statement starts on line 4"),
        (TRAINING, ["-o", "missing/out.json"], "its folder does not exist"),
        (TRAINING, ["-o", "script.py"], "would overwrite"),
        ("import torch; torch.rand(2**20).nonzero()", ["--fake"], "needs real data"),
        ("import cupy", ["--fake"], "CuPy has no fake arrays"),
    ],
)
def test_failures_are_one_message_and_write_nothing(record, source, options, cause):
    result = record(source, *options)
    assert (result.status, result.stderr.count("\n")) == (2, 1)
    assert cause in result.stderr
    assert not Path("out.json").exists()


def test_a_missing_script(tmp_path):
    result = run("record", tmp_path / "none.py", "-o", tmp_path / "out.json")
    assert (result.status, "No such file" in result.stderr) == (2, True)


OPTIMIZERS = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh())
weights, biases = (torch.optim.SGD([p]) for p in model.parameters())
for _ in range(6):
    model(torch.ones(8)).sum().backward()
    weights.step()
"""


def test_a_step_ends_when_every_optimizer_has_stepped(record):
    assert record(OPTIMIZERS + "    biases.step()", "--skip", 1, "--steps", 1).status == 0
    assert planner.load("out.json").ops.names[0] == "ones"
    assert (
        count("tanh"),
        list(planner.load("out.json").ops.phase.values()).count("optimizer"),
    ) == (1, 2)


def test_an_optimizer_that_never_steps_is_not_waited_for(record):
    result = record(OPTIMIZERS, "--skip", 1, "--steps", 2)
    assert (count("tanh"), "do not step in turn" in result.stderr) == (2, True)


def test_tensors_that_the_step_never_touches_are_counted(record):
    peaks = []
    for idle in ("", "average = torch.ones(1000)\n"):
        record("import torch\n" + idle + OPTIMIZERS, "--skip", 1, "--steps", 1)
        peaks.append(planner.load("out.json").live_bytes)
    assert peaks[1] - peaks[0] == 4000
