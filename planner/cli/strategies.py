from planner.cli import console, options
from planner.cli.command import Command
from planner.report.render.document import Cell, Document, Heading, Table
from planner.strategies.registry import strategies

_GROUPS = {
    "placement": "Placement",
    "recompute": "Recomputation (needs a trace with operators)",
    "allocator": "Allocator models (shown for comparison, never chosen)",
}


def list_strategies(as_json: options.AsJson = False) -> None:
    """List what -s accepts, with each one's options."""
    listed = [
        {"name": s.name, "role": s.role, "summary": s.summary, "options": s.options.describe()}
        for s in sorted(strategies().values(), key=lambda strategy: strategy.name)
    ]
    if as_json:
        console.print_json({"strategies": listed})
    else:
        console.show(_describe(listed))


def _describe(listed: list[dict[str, str]]) -> Document:
    for role, heading in _GROUPS.items():
        rows: list[list[str | Cell]] = []
        for entry in listed:
            if entry["role"] == role:
                rows.append([Cell(entry["name"], "strong"), entry["summary"]])
                rows += [["", Cell(entry["options"], "faint")]] if entry["options"] else []
        yield Heading(heading)
        yield Table("<<", rows)


COMMAND = Command("strategies", list_strategies)
