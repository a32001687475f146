"""Races `planner.compile` against what users would pick instead, at each rival's own peak.

Every figure comes from a process of its own. A rival's peak is that of a steady training step.
`planner.compile` gets it as a budget for the whole process, with the allocator capped at 1.05 times
that, and may use the link only against the rival that does.

Under `python -m tests.stand_in --dry`, memory and FLOPs are counted and times are estimated.
"""

import argparse
import json
import os
import sys
from contextlib import closing, redirect_stdout
from functools import partial
from pathlib import Path

import pytest

from planner.strategies.solving import parse_link
from tests.gpu_run import contenders, measuring, standings
from tests.gpu_run.standings import PLAIN, SHARES, planned_name
from tests.stand_in import runtime
from tests.stand_in.fixture import REAL_GPU, Servers
from traces.workloads import RECIPES

CAP = 1.05
STAND_INS_LINK = "25GB/s"
DEFAULT_RIVALS = ["checkpointing", "offloading", PLAIN]


class Race:
    """Whatever `path` already holds for the same device and options is not measured again."""

    def __init__(self, call, path, *, tiny, backend, on_gpu):
        self._call, self._path, self._options = call, path, {"tiny": tiny, "backend": backend}
        setting = self._options | {"on_gpu": on_gpu, "device": call(measuring.device_name)}
        self.results = json.loads(path.read_text()) if path and path.exists() else {}
        if self.results.get("setting") != setting:
            self.results = {"setting": setting, "workloads": {}}
        if "link" not in self.results:
            given = {"both": parse_link(STAND_INS_LINK)}
            self.results["link"] = call(measuring.link_speeds) if on_gpu else given

    def run(self, workload, against):
        self._entry(workload, PLAIN, contenders.plain)
        for name in against:
            rival, share = SHARES.get(name, (name, 1))
            theirs = self._entry(workload, rival, contenders.RIVALS[rival])
            if "error" not in theirs:
                budget = int(theirs["steady_peak"] * share)
                link = self.results["link"]["both"] if rival == "offloading" else None
                self._entry(
                    workload, planned_name(name), partial(contenders.planned, budget, link), budget
                )

    def _entry(self, workload, name, set_up, budget=None):
        entries = self.results["workloads"].setdefault(workload, {})
        if name not in entries or "error" in entries[name]:
            options = self._options | {
                "link": self.results["link"]["both"],
                "cap": CAP * budget if budget and not self._options["tiny"] else None,
            }
            try:
                entry = self._call(measuring.measure, workload, set_up, **options)
            except (Exception, pytest.fail.Exception) as error:  # the others are still worth having
                print(error.__cause__ or error)
                entry = {"error": f"{type(error).__name__}: {error}"}
            entries[name] = entry | {"budget": budget}
            print(workload, name, entries[name], flush=True)
            if self._path:
                unfinished = self._path.with_suffix(".part")
                unfinished.write_text(json.dumps(self.results, indent=1))
                unfinished.replace(self._path)
        return entries[name]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.gpu_run.race", description=__doc__)
    parser.add_argument("workloads", nargs="+", choices=list(RECIPES))
    parser.add_argument(
        "--against", nargs="+", choices=[*contenders.RIVALS, *SHARES], default=DEFAULT_RIVALS
    )
    parser.add_argument("--results", type=Path, help="a JSON file to add to, after each figure")
    parser.add_argument(
        "--tiny", action="store_true", help="with no cap, which one segment would pass"
    )
    parser.add_argument("--backend", default="inductor")
    options = parser.parse_args()
    if on_gpu := not runtime.is_loaded():
        os.environ[REAL_GPU] = "1"
    with closing(Servers()) as servers, redirect_stdout(sys.stderr):
        call = partial(servers.call, dry=not on_gpu and runtime.is_dry())
        race = Race(
            call, options.results, tiny=options.tiny, backend=options.backend, on_gpu=on_gpu
        )
        for workload in options.workloads:
            race.run(workload, options.against)
    print(standings.table(race.results))
    sys.exit("\n".join(standings.misses(race.results)) or None)


if __name__ == "__main__":
    main()
