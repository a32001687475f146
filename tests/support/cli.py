"""Running the command line inside the test process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import pytest

from planner.cli.app import main


@dataclass
class Run:
    status: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def run(*arguments):
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in "12")
    with redirect_stdout(stdout), redirect_stderr(stderr), pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return Run(stopped.value.code, *(s.buffer.getvalue().decode() for s in (stdout, stderr)))
