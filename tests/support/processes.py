"""The peak memory of a whole Python process."""

import subprocess
import sys

from tests.support.corpus import ROOT

# A process's peak memory starts at its parent's, so a small one stands between.
_MEASURE = """import resource, subprocess, sys
status = subprocess.run([sys.executable, *sys.argv[1:]]).returncode
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(status)"""


def measured_python(*arguments, check=True):
    """The lines that it prints, and its peak in bytes."""
    command = [sys.executable, "-c", _MEASURE, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE, check=check)
    *lines, kibibytes = done.stdout.splitlines()
    return lines, 1024 * int(kibibytes)
