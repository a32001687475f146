"""The commands beside the shell: outputs, pipes, and trouble that is not the user's input."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

import planner
from tests.support import cli
from tests.support.corpus import ROOT
from tests.support.traces import TINY, tiny, trace_of

PACK = ("compare", "tiny.json", "-s", "pack")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planner.save(tiny(), "tiny.json")


def process(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **environment):
    command = [sys.executable, "-m", "planner", *arguments]
    env = {**os.environ, "PYTHONPATH": str(ROOT), **environment}
    return subprocess.run(command, stdout=stdout, stderr=stderr, text=True, env=env)


@pytest.mark.parametrize("second_name", [os.symlink, os.link])
def test_an_input_is_known_by_any_of_its_names(second_name):
    second_name("tiny.json", "other.json")
    run = cli.run("convert", "tiny.json", "other.json")
    assert (run.status, run.stderr) == (
        2,
        "error: other.json: writing there would overwrite an input of this command\n",
    )


@pytest.mark.parametrize(
    ("victim", "arguments"),
    [
        ("report.json", [*PACK, "--baseline", "report.json", "--save-plan"]),
        ("mine.py", [*PACK, "-s", "mine.py:run", "--save-plan"]),
        ("cut.json", [*PACK, "cut.json", "--html"]),
        ("tiny.json", ["explain", "tiny.json", "--html"]),
        ("copy.json", ["diff", "tiny.json", "copy.json", "--html"]),
    ],
)
def test_no_output_replaces_any_input(victim, arguments):
    Path("report.json").write_text(cli.run(*PACK, "--json").stdout)
    Path("mine.py").write_text("def run(trace):\n    return range(4)\n")
    Path("cut.json").write_text("{")
    shutil.copy("tiny.json", "copy.json")
    before = Path(victim).read_bytes()
    run = cli.run(*arguments, victim)
    assert (run.status, Path(victim).read_bytes()) == (2, before)
    assert "would overwrite an input" in run.stderr


def test_python_may_save_over_what_it_loaded():
    planner.save(planner.load("tiny.json"), "tiny.json")
    assert planner.load("tiny.json").digest == tiny().digest


def test_a_replaced_file_keeps_its_mode_and_its_other_names():
    Path("out.json").touch()
    Path("out.json").chmod(0o640)
    Path("soft").symlink_to("out.json")
    assert cli.run("convert", "tiny.json", "soft").status == 0
    assert (Path("out.json").stat().st_mode & 0o777, Path("soft").is_symlink()) == (0o640, True)
    Path("hard").hardlink_to("out.json")
    Path("hard").write_text("old")
    assert cli.run("convert", "tiny.json", "out.json").status == 0
    assert planner.load("hard").digest == tiny().digest


def test_a_descriptor_is_written_where_it_stands():
    with Path("log").open("a") as log:
        print("before", file=log, flush=True)
        assert cli.run("convert", "tiny.json", f"/dev/fd/{log.fileno()}").status == 0
        print("after", file=log)
    assert Path("log").read_text() == f"before\n{Path('tiny.json').read_text()}after\n"


def test_a_closed_pipe_ends_the_command_after_its_saves():
    reading, writing = os.pipe()
    os.close(reading)
    done = process(*PACK, "--save-plan", "plan.json", stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, "")
    assert planner.load_plan("plan.json").peak_bytes == 5632


def test_a_full_disk_is_one_line_and_status_2():
    with Path("/dev/full").open("w") as full:
        done = process(*PACK, stdout=full)
    assert (done.returncode, done.stderr) == (2, "error: no space left on device\n")


def test_a_name_that_the_terminal_cannot_encode_is_escaped():
    planner.save(trace_of(TINY["buffers"], TINY["ops"], name="層"), "tiny.json")
    done = process(*PACK, PYTHONIOENCODING="ascii")
    assert (done.returncode, done.stdout.splitlines()[0]) == (0, r"\u5c64")


def test_a_file_name_that_is_not_utf8():
    Path(name := os.fsdecode(b"\xe9t\xe9.csv")).write_text("id,lower,upper,size\na,0,1,8\n")
    assert cli.run("convert", name, "out.json").status == 0
    Path("report.json").write_text(cli.run("compare", name, "--json").stdout)
    assert json.loads(Path("out.json").read_text())["name"] == "\ufffdt\ufffd"
    assert cli.run("compare", name, "--baseline", "report.json").status == 0


@pytest.mark.parametrize("path", ["~nobody-here/t.json", "x" * 300, "circle"], ids=range(3))
def test_a_path_that_cannot_be_followed_does_not_stop_the_others(path):
    Path("circle").symlink_to("circle")
    run = cli.run(*PACK, path, "--json")
    assert (run.status, len(run.json["traces"]), run.stderr.count("error: ")) == (2, 1, 1)


@pytest.mark.parametrize(
    ("failure", "status", "last_line"),
    [
        (MemoryError(), 2, "error: this machine has too little memory for the job"),
        (RuntimeError("can't start new thread"), 2, "error: no more threads can be started"),
        (planner.NotApplicableError("not for this trace"), 2, "error: not for this trace"),
        (KeyError("a defect"), 70, "KeyError: 'a defect'"),
    ],
)
def test_status_1_is_never_an_accident(monkeypatch, failure, status, last_line):
    def fail(*arguments, **keywords):
        raise failure

    monkeypatch.setattr("planner.cli.compare.evaluate", fail)
    run = cli.run(*PACK)
    assert run.status == status
    assert run.stderr.splitlines()[-1].startswith(last_line)


def test_version():
    assert cli.run("--version").stdout == f"planner {version('memplan')}\n"
