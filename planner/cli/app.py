"""Gathers the commands, and turns errors into messages and exit statuses."""

import errno
import gc
import importlib
import io
import os
import pkgutil
import resource
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import Annotated, Any

import typer

from planner import cli
from planner.cli import console
from planner.cli.command import Command
from planner.core import progress
from planner.core.discovery import defined_in
from planner.core.errors import BudgetError, InputError, InvalidPlanError, PlannerError
from planner.core.units import format_bytes
from planner.formats.files import one_command

_DEFECT = 70  # EX_SOFTWARE. Python's own status for a crash, 1, means that nothing fits.
_INTERRUPTED, _PIPE_CLOSED = 128 + signal.SIGINT, 128 + signal.SIGPIPE


@cache
def _stop_scanning_imports() -> None:
    """The garbage collector's passes over imported modules take a fifth of a short run."""
    gc.freeze()


def _status_of(run: Callable[[], int | None]) -> int:
    """Run it, and say what went wrong, if anything."""
    try:
        status = run() or 0
        sys.stdout.flush()
    except PlannerError as error:
        console.error(error)
        return 1 if isinstance(error, BudgetError | InvalidPlanError) else InputError.exit_status
    except KeyboardInterrupt:
        console.error("interrupted")
        return _INTERRUPTED
    except BrokenPipeError:
        console.drop_unwritten()
        return _PIPE_CLOSED
    except Exception as error:
        console.drop_unwritten()
        if trouble := _trouble(error):
            console.error(trouble + _address_limit(error))
            return InputError.exit_status
        traceback.print_exc()
        return _DEFECT
    return status


def _trouble(error: Exception) -> str | None:
    """What is wrong with the environment, if that is the cause."""
    if isinstance(error, MemoryError):
        return "this machine has too little memory for the job"
    if isinstance(error, OSError):
        cause = (error.strerror or str(error)).lower()
        return f"{error.filename}: {cause}" if error.filename else cause
    if isinstance(error, ImportError):
        return f"a library cannot be loaded: {error}"
    if isinstance(error, RuntimeError) and "start new thread" in str(error):
        return "no more threads can be started; try --jobs 1"
    return None


def _address_limit(error: Exception) -> str:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    is_unrelated = isinstance(error, OSError) and error.errno not in (None, errno.ENOMEM)
    if limit == resource.RLIM_INFINITY or is_unrelated:
        return ""
    return f" (ulimit -v allows {format_bytes(limit)} of address space)"


def _with_exit_status(run: Callable[..., int | None]) -> Callable[..., None]:
    @wraps(run)
    def guarded(*args: Any, **kwargs: Any) -> None:
        _stop_scanning_imports()
        with one_command(), progress.shown_by(console.ProgressBars()):
            raise typer.Exit(_status_of(lambda: run(*args, **kwargs)))

    return guarded


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        raise typer.Exit(_status_of(lambda: print(f"planner {version('memplan')}")))


def _common_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> None:
    if sys.stderr is None:  # the next file to be opened would take its place
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        sys.stderr = os.fdopen(2, "w")
    if sys.stdout is None:
        console.error("standard output is closed")
        sys.exit(InputError.exit_status)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for names that it cannot encode
    sys.exit(_status_of(lambda: _run(sys.argv[1:] if arguments is None else list(arguments))))


def _commands_for(arguments: list[str]) -> list[Command]:
    """Loading every command would take a tenth of a short run, so a named one is loaded alone."""
    modules = {found.name for found in pkgutil.iter_modules(cli.__path__)}
    if arguments and arguments[0] in modules:
        module = importlib.import_module(f"planner.cli.{arguments[0]}")
        if hasattr(module, "COMMAND"):
            return [module.COMMAND]
    return list(defined_in("planner.cli", Command))


def _run(arguments: list[str]) -> None:
    app = typer.Typer(
        help="Plan GPU memory from allocation traces, and prove the plan by replaying it.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_common_options)
    for command in _commands_for(arguments):
        app.command(command.name)(_with_exit_status(command.run))
    app(arguments, prog_name="planner")
