"""The peak memory of a whole Python process."""

import subprocess
import sys

from tests.support.corpus import ROOT

# A process's peak memory starts at its parent's, so a small one stands between.
_MEASURE = """import resource, subprocess, sys
subprocess.run([sys.executable, *sys.argv[1:]], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def measured_python(*arguments):
    """The lines that it prints, and its peak in bytes."""
    command = [sys.executable, "-c", _MEASURE, *map(str, arguments)]
    *lines, kibibytes = subprocess.check_output(command, cwd=ROOT, text=True).splitlines()
    return lines, 1024 * int(kibibytes)
