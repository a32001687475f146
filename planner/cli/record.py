from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli import console, options
from planner.cli.command import Command
from planner.core.errors import InputError
from planner.core.units import format_bytes
from planner.formats.files import protect
from planner.formats.outputs import check_output
from planner.formats.saving import save


class Library(StrEnum):
    torch = "torch"
    cupy = "cupy"


def record(
    script: Annotated[Path, Argument(metavar="SCRIPT", help="A PyTorch or CuPy program.")],
    output: Annotated[Path, Option("-o", "--output", metavar="TRACE", help="The file to write.")],
    arguments: Annotated[
        list[str] | None, Argument(metavar="[-- ARGS...]", help="Passed to the script.")
    ] = None,
    skip: Annotated[int, Option(min=0, metavar="N", help="Warm-up steps to leave out.")] = 0,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop the script after recording N steps.")
    ] = None,
    step_end: Annotated[
        str | None,
        Option(
            metavar="WHERE",
            help="optimizer, backward, forward, a function of the script, or the line of a loop.",
        ),
    ] = None,
    fake: Annotated[
        bool, Option("--fake", help="Run as on a GPU, with no GPU and no memory; estimate costs.")
    ] = False,
    gpu: Annotated[
        str | None,
        Option(metavar="NAME", help="The card that --fake stands in for. Default: h100."),
    ] = None,
    library: Annotated[Library | None, Option(help="Default: what the script imports.")] = None,
    device: options.Device = None,
) -> None:
    """Run an unchanged PyTorch or CuPy script, and write its trace."""
    from planner.recording.script import Settings, record_script

    target = output.absolute()  # the script may change the directory
    protect(script)
    check_output(target)
    if not target.parent.is_dir():
        raise InputError(f"{output}: cannot write it: its folder does not exist")
    settings = Settings(
        arguments=arguments or (),
        skip=skip,
        steps=steps,
        step_end=step_end,
        library=library,
        fake=fake,
        gpu=gpu,
        device=device,
    )
    trace = record_script(script, settings)
    save(trace, target)
    for note in trace.notes:
        console.note(note)
    counts = f"{len(trace.ops)} operators" if trace.ops else f"{len(trace.buffers)} buffers"
    console.note(f"{output}: {counts}, peak {format_bytes(trace.live_bytes)} on {trace.device}")


COMMAND = Command("record", record)
