"""What shows only when the command is a process of its own."""

import json
import signal
import subprocess
import sys

import pytest

import planner
from tests.support.corpus import ROOT
from tests.support.problems import jigsaw
from tests.support.traces import tiny


def test_the_main_job_imports_nothing_heavy(tmp_path):
    planner.save(tiny(), tmp_path / "tiny.json")
    command = [sys.executable, "-X", "importtime", "-m", "planner.compare", tmp_path / "tiny.json"]
    done = subprocess.run(
        [*command, "--json", "--replay=host"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert json.loads(done.stdout)["traces"][0]["chosen"] == "pack"
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported
    assert imported.isdisjoint({"torch", "cupy", "matplotlib", "highspy"})


def test_a_child_process_of_a_strategy_does_not_spoil_the_report(tmp_path):
    (tmp_path / "s.py").write_text(
        "import os\ndef run(t):\n os.system('echo hi')\n return range(4)"
    )
    planner.save(tiny(), tmp_path / "tiny.json")
    arguments = ["compare", tmp_path / "tiny.json", "--json", "-s", f"{tmp_path}/s.py:run"]
    done = subprocess.run(
        [sys.executable, "-m", "planner", *arguments], cwd=ROOT, capture_output=True
    )
    assert (json.loads(done.stdout)["traces"][0]["replay"]["ok"], done.stderr) == (True, b"hi\n")


# Says when the search has begun, so that the signal arrives in compiled code.
ANNOUNCING = """
import sys, threading
from planner._native import packing
from planner.cli.app import main
search = packing.pack
def announced(*arguments):
    threading.Timer(0.2, print, ["searching"], {"file": sys.stderr}).start()
    return search(*arguments)
packing.pack = announced
main()
"""


@pytest.mark.parametrize("jobs", ["1", "2"])
def test_ctrl_c_stops_a_search_that_would_never_end(tmp_path, jobs):
    planner.save(jigsaw(1500, missing=0), tmp_path / "hard.json")
    arguments = ["compare", tmp_path / "hard.json", "-s", "pack:effort=1e6", "-s", "naive"]
    arguments += ["--jobs", jobs, "--save-plan", tmp_path / "plan.json"]
    process = subprocess.Popen(
        [sys.executable, "-c", ANNOUNCING, *arguments],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        assert process.stderr.readline() == "searching\n"
        process.send_signal(signal.SIGINT)
        _, stderr = process.communicate(timeout=60)
    finally:
        process.kill()
    assert (process.returncode, stderr) == (130, "error: interrupted\n")
    assert [path.name for path in tmp_path.iterdir()] == ["hard.json"]
