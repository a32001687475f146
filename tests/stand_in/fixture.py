"""The fixture `on_stand_in`."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import cloudpickle
import pytest
from _pytest.config import parse_warning_filter

from tests.stand_in import runtime

REAL_GPU = "PLANNER_REQUIRE_GPU"  # `make gpu` sets this variable


def uses_real_gpu():
    return bool(os.environ.get(REAL_GPU))


def python(dry=False):
    """The start of a command that runs a script, or `-m` and a module, with a CUDA device."""
    return [
        sys.executable,
        *([] if uses_real_gpu() else ["-m", "tests.stand_in"] + ["--dry"] * dry),
    ]


def with_filters(filters, test):
    """`filters` are the arguments of a test's `filterwarnings` marks, the nearest first."""
    for text in reversed(filters):
        warnings.filterwarnings(*parse_warning_filter(text, escape=False))
    test()


class Servers:
    def __init__(self):
        self._running = {}

    def call(self, function, /, *args, dry=False, **kwargs):
        __tracebackhide__ = True
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            (folder / "call").write_bytes(cloudpickle.dumps((function, args, kwargs)))
            (folder / "output").touch()
            try:
                status = self._ask(folder, dry)
            finally:
                print((folder / "output").read_text(errors="replace"), end="")
            if not (folder / "outcome").exists():
                ending = signal.Signals(-status).name if status < 0 else f"status {status}"
                pytest.fail(f"the process ended with {ending}; see its output")
            kind, value, traceback = pickle.loads((folder / "outcome").read_bytes())
        if kind == "skipped":
            pytest.skip(value)
        if kind == "raised":
            raise value from RuntimeError(f"in the process with the device:\n{traceback}")
        return value

    def _ask(self, folder, dry):
        if dry not in self._running:
            self._running[dry] = subprocess.Popen(
                [*python(dry), "-m", "tests.stand_in.server"],
                cwd=runtime.ROOT,
                env=os.environ | {"OMP_NUM_THREADS": "1", "PYTHONFAULTHANDLER": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
                process_group=0,
            )
        server = self._running[dry]
        try:
            print(folder, file=server.stdin, flush=True)
            if not (answer := server.stdout.readline()):
                pytest.fail("the stand-in's server has stopped; see its output")
        except BaseException:  # after an interrupt, the call would otherwise run on
            self.close()
            raise
        return int(answer)

    def close(self):
        while self._running:
            with self._running.popitem()[1] as server:
                os.killpg(server.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def on_stand_in():
    """`on_stand_in(function, *args, dry=False, **kwargs)` calls it in a fresh process with "cuda".

    Its result comes back, or its error is raised here. Neither may hold a CUDA tensor. The device
    is the stand-in, which with `dry` drops its launches, or under `make gpu` the real one.
    """
    if not uses_real_gpu() and (reason := runtime.why_unavailable()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    servers = Servers()
    yield servers.call
    servers.close()
