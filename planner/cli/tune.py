from planner.cli import console, options
from planner.cli.command import Command
from planner.diagnosis.tuning import find_settings
from planner.report.render.tuning import describe


def tune(
    path: options.TraceFile,
    capacity: options.Capacity = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
    as_json: options.AsJson = False,
) -> int:
    """Find the PYTORCH_CUDA_ALLOC_CONF that reserves least, and the smallest capacity."""
    result = find_settings(options.load_with_notes(path, device), capacity, jobs)
    if as_json:
        console.print_json(result.to_dict())
    else:
        console.show(describe(result))
    return int(capacity is not None and not result.best.survives)


COMMAND = Command("tune", tune)
