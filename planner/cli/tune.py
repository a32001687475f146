from planner.cli import console, options
from planner.cli.command import Command
from planner.diagnosis import tuning


def tune(
    path: options.TraceFile,
    capacity: options.Capacity = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
    as_json: options.AsJson = False,
) -> int:
    """Find the PYTORCH_CUDA_ALLOC_CONF that reserves least, and the smallest capacity."""
    result = tuning.tune(options.load_with_notes(path, device), capacity, jobs=jobs)
    if as_json:
        console.print_json(result.to_dict())
    else:
        console.out.print(str(result), soft_wrap=True)
    return int(capacity is not None and not result.best.survives)


COMMAND = Command("tune", tune)
