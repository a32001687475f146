from rich.table import Table
from rich.text import Text

from planner.cli import console, options
from planner.cli.command import Command
from planner.core.text import printable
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
        return
    for role, heading in _GROUPS.items():
        table = Table.grid(padding=(0, 2))
        table.add_column(style="bold", min_width=13)
        table.add_column(overflow="fold")
        for entry in listed:
            if entry["role"] == role:
                text = Text(printable(entry["summary"]))
                if entry["options"]:
                    text.append(f"\n{entry['options']}", style="dim")
                table.add_row(Text(f"  {printable(entry['name'])}"), text)
        console.out.print(heading, table, "", sep="\n")


COMMAND = Command("strategies", list_strategies)
