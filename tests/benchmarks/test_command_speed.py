"""The whole command, start-up included, beside an interpreter that only imports its libraries."""

import subprocess
import sys

from tests.support.corpus import ROOT


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, check=True)


def test_a_small_trace(gates):
    arguments = ["-m", "planner.compare", "traces/vgg-a-infer.json", "--replay", "host"]
    done, ours = gates.ours(lambda: python(*arguments))
    _, imports = gates.other(lambda: python("-c", "import msgspec, numpy, rich.table, typer"), 5)
    assert b"replay passed" in done.stdout
    gates.at_most(f"a small trace ({ours:.2f} s), times the imports alone", ours / imports, 3)


def test_the_main_job(gates):
    traces = sorted(ROOT.glob("traces/*.json"))[: gates.size(None, 1)]
    done, seconds = gates.ours(lambda: python("-m", "planner.compare", *traces), rounds=1)
    assert done.stdout.count(b"replay passed") == len(traces)
    gates.show(f"the main job on {len(traces)} traces: {seconds:.1f} s")
