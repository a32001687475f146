"""`planner fit` as a process among others."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.fitting import saved

WAITING = """
import os, signal, time
from planner.diagnosis.fit.workers import started

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it

def job():
    os.write(1, b"started\\n")
    time.sleep(600)

with started([job] * 5, 2) as waits:
    waits[0]()
"""


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL, signal.SIGINT])
def test_workers_are_as_many_as_asked_and_end_with_their_parent(ending):
    with subprocess.Popen([sys.executable, "-c", WAITING], stdout=subprocess.PIPE) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"started\n"] * 2
        os.kill(parent.pid, ending)
        assert parent.communicate(timeout=60)[0] == b""  # the pipe ends once all have


@pytest.mark.slow
def test_it_answers_in_a_limited_address_space(tmp_path, monkeypatch):
    with monkeypatch.context() as there:
        there.chdir(tmp_path)
        config = tmp_path / saved()
    command = [sys.executable, "-m", "planner", "fit", config, "--gpu", "h100"]
    limited = ["sh", "-c", f'ulimit -v {32 * 2**20} && exec "$@"', "sh", *command]
    assert "Yes, it fits" in subprocess.run(limited, capture_output=True, text=True).stdout
