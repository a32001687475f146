from typing import Annotated

from typer import Argument

from planner.cli import console, options
from planner.cli.command import Command
from planner.diagnosis.difference import find_difference
from planner.diagnosis.explaining import load_any_state
from planner.report.render.difference import describe


def diff(
    first: Annotated[str, Argument(metavar="A", help="The earlier trace or snapshot.")],
    second: Annotated[str, Argument(metavar="B", help="The later one.")],
    device: options.Device = None,
    top: options.Top = 8,
    as_json: options.AsJson = False,
    html: options.Html = None,
) -> None:
    """Show why the peak changed between two recordings, by source line, module and kind."""
    before, after = (options.load_with_notes(p, device, load_any_state) for p in (first, second))
    options.check_outputs(html)
    found = find_difference(before, after)

    def save_page() -> None:
        if html is not None:
            from planner.report.pages import save_difference_page

            save_difference_page(html, found, before, after, top)

    with console.saving_first(save_page):
        if as_json:
            console.print_json(found.to_dict())
        else:
            console.show(describe(found, top))


COMMAND = Command("diff", diff)
