"""The parts of `make gpu`, the most valuable first, each as the arguments of a Python process."""

from tests.support.corpus import ROOT

_OTHER_WORKLOADS = ["qwen-lora", "bert", "vit", "resnet50", "t5"]
_BUDGETS = ["activation-budget-0.5", "activation-budget-0.2", "activation-budget-0"]


def parts(folder, *, on_gpu, tiny):
    """They write their files into `folder`."""
    small = ["--tiny"] * tiny
    pytest = ["-m", "pytest", "-v", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    traces = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("traces/*.json"))

    def race(workload, *against):
        options = [*small, "--results", str(folder / "race.json"), *["--against"] * bool(against)]
        return ["-m", "tests.gpu_run.race", workload, *options, *against]

    def tests(marks):
        # Each worker may hold a model of full size.
        where = ["tests/formats"] if tiny else ["-n", "3", "--dist", "worksteal"]
        return [*pytest, *where, "--benchmark-disable", "-m", f"(gpu or cuda) and {marks}"]

    return {
        "example": ["-m", "tests.gpu_run.example", *small],
        "tests": tests("not slow"),
        "race-gpt2": race("gpt2"),
        "race-llama": race("llama"),
        "traces": [
            "-m",
            "traces.record",
            "--out",
            str(folder / "traces"),
            *["alexnet-train"] * tiny,
        ],
        "replay": [
            "-m",
            "planner.compare",
            *traces[: 1 if tiny else None],
            "--replay",
            "gpu" if on_gpu else "host",
        ],
        **{f"race-{name}": race(name) for name in _OTHER_WORKLOADS},
        **{
            f"budgets-{name}": race(
                name, *_BUDGETS[1:], "below-activation-budgets", "half", _BUDGETS[0]
            )
            for name in ("gpt2", "llama")
        },
        "slow-tests": tests("not slow" if tiny else "slow"),
        "benchmarks": [
            *pytest,
            "tests/benchmarks",
            "-m",
            "gpu",
            "--benchmark-columns=min,median,rounds",
        ],
    }
