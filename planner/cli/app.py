"""Gathers the commands, and turns errors into messages and exit statuses."""

import gc
import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Any

import typer

from planner.cli import console
from planner.cli.command import Command
from planner.core import progress
from planner.core.discovery import defined_in
from planner.core.errors import PlannerError

_INTERRUPTED = 130


@cache
def _stop_scanning_imports() -> None:
    """The garbage collector's passes over imported modules take a fifth of a short run."""
    gc.freeze()


def _with_exit_status(run: Callable[..., int | None]) -> Callable[..., None]:
    @wraps(run)
    def guarded(*args: Any, **kwargs: Any) -> None:
        _stop_scanning_imports()
        try:
            with progress.shown_by(console.ProgressBars()):
                status = run(*args, **kwargs)
        except PlannerError as error:
            console.error(error)
            status = error.exit_status
        except KeyboardInterrupt:
            console.error("interrupted")
            status = _INTERRUPTED
        raise typer.Exit(status or 0)

    return guarded


def main(arguments: Sequence[str] | None = None) -> None:
    app = typer.Typer(
        help="Plan GPU memory from allocation traces, and prove the plan by replaying it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(lambda: None)
    for command in defined_in("planner.cli", Command):
        app.command(command.name)(_with_exit_status(command.run))
    app(sys.argv[1:] if arguments is None else list(arguments), prog_name="planner")
