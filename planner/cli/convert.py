from typing import Annotated

from typer import Argument

from planner.cli import options
from planner.cli.command import Command
from planner.formats.saving import save


def convert(
    source: options.TraceFile,
    target: Annotated[str, Argument(metavar="OUT", help="Gzipped if it ends in .gz.")],
    device: options.Device = None,
) -> None:
    """Write any supported trace in planner's own format."""
    save(options.load_with_notes(source, device), target)


COMMAND = Command("convert", convert)
