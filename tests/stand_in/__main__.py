"""usage: python -m tests.stand_in [--dry] (SCRIPT | -m MODULE) [ARGUMENT ...]"""

import faulthandler
import runpy
import sys
from pathlib import Path

from tests.stand_in import runtime
from tests.stand_in.installing import install


def main(arguments):
    dry = arguments[:1] == ["--dry"]
    arguments = arguments[dry:]
    if arguments in ([], ["-m"], ["-h"], ["--help"]):
        sys.exit(__doc__)
    if reason := runtime.why_unavailable():
        sys.exit(reason)
    faulthandler.enable()
    install(dry)
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


main(sys.argv[1:])
