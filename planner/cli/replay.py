from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

from typer import Argument, Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.core.errors import InvalidPlanError
from planner.core.units import format_bytes
from planner.core.verify import verify
from planner.execution.replay.replaying import replay
from planner.formats.files import naming_file
from planner.formats.plan_file import load_plan


class Backend(StrEnum):
    auto = "auto"
    gpu = "gpu"
    host = "host"


def replay_plan(
    trace_file: options.TraceFile,
    plan_file: Annotated[str, Argument(metavar="PLAN", help="From compare --save-plan.")],
    no_verify: Annotated[bool, Option("--no-verify", help="Rely on the replay alone.")] = False,
    backend: Annotated[Backend, Option("--replay", help="Where to replay.")] = Backend.auto,
    full_size: Annotated[
        bool, Option("--full-size", help="Never compact addresses, even on the host.")
    ] = False,
    device: options.Device = None,
    as_json: options.AsJson = False,
) -> None:
    """Verify a saved plan and run it on memory."""
    plan = load_plan(plan_file)
    trace = options.load_with_notes(trace_file, device or plan.device)
    try:
        with naming_file(plan_file):
            plan = plan.bound_to(trace)
        figures = None if no_verify else verify(trace, plan)
        outcome = replay(trace, plan, backend.value, full_size=full_size or None)
    except InvalidPlanError as error:
        raise InvalidPlanError(f"{plan_file}: invalid plan: {error}") from None
    if as_json:
        console.print_json({"verified": figures and asdict(figures), "replay": asdict(outcome)})
    else:
        verified = "verified" if figures else "not verified"
        console.out.print(f"Plan of {format_bytes(plan.peak_bytes)}: {verified}; {outcome}.")


COMMAND = Command("replay", replay_plan)
