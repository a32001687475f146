"""Runs each call in a process of its own, forked from this one, which has done the slow imports.

It reads the name of a folder from each line of its input, and answers with the exit status.
"""

import gc
import importlib
import os
import sys
import traceback
from pathlib import Path

import cloudpickle
import pytest
from _pytest.config import _prepareconfig

from tests.stand_in import runtime

_SLOW_IMPORTS = ["torch._inductor.compile_fx", "transformers.modeling_utils"]


def _prepare_to_fork():
    import torch

    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    assert not torch.cuda.max_memory_reserved(), "an import has used the device"
    torch.cuda._is_in_bad_fork = lambda: False  # there is no driver for a fork to break


def _outcome(folder):
    try:
        function, args, kwargs = cloudpickle.loads((folder / "call").read_bytes())
        return cloudpickle.dumps(("returned", function(*args, **kwargs), None))
    except pytest.skip.Exception as skip:
        return cloudpickle.dumps(("skipped", skip.msg, None))
    except BaseException as error:
        text = traceback.format_exc()
        try:
            cloudpickle.loads(outcome := cloudpickle.dumps(("raised", error, text)))
        except Exception:
            return cloudpickle.dumps(("raised", AssertionError(repr(error)), text))
        return outcome


def _call(folder):
    with (folder / "output").open("w") as output:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(output.fileno(), stream.fileno())
    if runtime.is_loaded():
        runtime.library.stand_in_start(runtime.is_dry())
    (folder / "outcome").write_bytes(_outcome(folder))
    sys.stdout.flush()


def main():
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    # This installs the import hook by which a failed `assert` in a test shows its values.
    _prepareconfig(["--noconftest", "--capture=no", "--disable-plugin-autoload"])
    if runtime.is_loaded():
        _prepare_to_fork()
    else:  # a real driver does not survive a fork, and the other imports may start it
        importlib.import_module("torch")
    gc.freeze()
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                _call(Path(line.rstrip("\n")))
            finally:
                os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), file=answers, flush=True)


if __name__ == "__main__":
    main()
