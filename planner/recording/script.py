"""Recording some steps of an unchanged PyTorch or CuPy script."""

import ast
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

from planner.core.cards import DEFAULT_CARD, find_card
from planner.core.errors import InputError, PlannerError, import_extra
from planner.core.trace import Trace
from planner.recording import step_ends
from planner.recording.cupy_tape import CupyTape


@dataclass(frozen=True, kw_only=True)
class Settings:
    arguments: Sequence[str] = ()
    skip: int = 0
    steps: int | None = None
    step_end: str | None = None
    library: str | None = None  # torch or cupy
    fake: bool = False
    gpu: str | None = None
    device: str | None = None


class _Enough(BaseException):
    """Stops the script, past its own `except Exception`."""


class _Window:
    """Keeps the tape running from the end of the last skipped step to that of the last wanted."""

    def __init__(self, tape: AbstractContextManager[Any], settings: Settings) -> None:
        self.ended = 0
        self._tape, self._settings = tape, settings
        self._recording = ExitStack()

    def __enter__(self) -> None:
        self._start_if_due()

    def __exit__(self, *_: object) -> None:
        self._recording.close()

    def end_step(self) -> None:
        self.ended += 1
        self._start_if_due()
        if self._settings.steps and self.ended >= self._settings.skip + self._settings.steps:
            self.stop()

    def stop(self) -> NoReturn:
        self._recording.close()  # before unwinding frees what the script holds
        raise _Enough

    def _start_if_due(self) -> None:
        if self.ended == self._settings.skip:
            self._recording.enter_context(self._tape)


def _parse(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(error.strerror or str(error)) from None
    except (SyntaxError, ValueError) as error:
        raise InputError(f"it is not a Python script: {error}") from None


def _library_of(tree: ast.AST) -> str:
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(str(node.module).partition(".")[0])
    return "cupy" if imported & {"cupy", "cupyx"} and "torch" not in imported else "torch"


@contextmanager
def _as_main(path: Path, arguments: Sequence[str]) -> Iterator[dict[str, Any]]:
    module = ModuleType("__main__")
    module.__file__ = str(path)
    search_path, main = [str(path.resolve().parent), *sys.path], sys.modules["__main__"]
    sys.modules["__main__"] = module
    try:
        with patch.multiple(sys, argv=[str(path), *arguments], path=search_path):
            yield vars(module)
    finally:
        sys.modules["__main__"] = main


def _explain(error: BaseException, path: Path, settings: Settings) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f"line {frame.lineno}: " for frame in frames if frame.filename == str(path)]
    kind, text = type(error).__name__, str(error).strip().partition("\n")[0]
    hint = ""
    if "OutOfMemory" in kind and settings.library == "torch":
        hint = "; --fake records it without the memory"
    cause = f"the script raised {kind}: {text}{hint}"
    if kind == "NeedsDataError":
        cause = f"the operator {text} needs real data, so record the script without --fake"
    return "".join([*lines[-1:], cause])


def _run(tree: ast.Module, path: Path, scope: dict[str, Any], settings: Settings) -> None:
    try:
        exec(compile(tree, str(path), "exec"), scope)
    except _Enough:
        pass
    except SystemExit as stop:
        if stop.code:
            raise InputError(f"the script exited with {stop.code!r}") from None
    except Exception as error:
        raise InputError(_explain(error, path, settings)) from None


def _step_counter(
    tree: ast.Module, path: Path, settings: Settings, window: _Window, note: Callable[[str], None]
) -> AbstractContextManager[None]:
    place = settings.step_end
    if not (settings.skip or settings.steps):
        return nullcontext()
    if settings.library == "torch" and place in (None, *step_ends.TORCH_EVENTS):
        return step_ends.after_torch_event(place, window.end_step, note)
    if place is None:
        if not (line := step_ends.last_loop(tree)):
            raise InputError("it has no loop; name the function that runs a step with --step-end")
        place = str(line)
        note(f"a step is one turn of the loop on line {place}")
    return step_ends.after_place(place, tree, str(path), window.end_step)


def _tape_for(path: Path, settings: Settings) -> Any:
    if settings.gpu and not settings.fake:
        raise InputError("--gpu names the card that --fake stands in for; a real run uses its own")
    if settings.library == "cupy":
        if settings.fake:
            raise InputError("CuPy has no fake arrays: --fake is for PyTorch scripts")
        return CupyTape(path.stem)
    import_extra("torch", "torch")
    from planner.recording.pytorch.script_tape import ScriptTape

    return ScriptTape(path.stem, settings.device, settings.gpu)


def _record(path: Path, settings: Settings) -> Trace:
    tree, notes = _parse(path), dict[str, None]()
    settings = replace(settings, library=settings.library or _library_of(tree))
    tape = _tape_for(path, settings)
    window = _Window(tape, settings)
    with ExitStack() as stack:
        scope = stack.enter_context(_as_main(path, settings.arguments))
        if settings.fake:
            from planner.recording.pytorch.fake.running import script_on_fake_gpu

            card = find_card(settings.gpu) if settings.gpu else DEFAULT_CARD

            def stop_at_save() -> NoReturn:
                notes.setdefault("the script was stopped where it would have saved fake weights")
                window.stop()

            stack.enter_context(script_on_fake_gpu(card, notes.setdefault, stop_at_save))
        stack.enter_context(_step_counter(tree, path, settings, window, notes.setdefault))
        with window:
            _run(tree, path, scope, settings)

    recorded = window.ended - settings.skip
    if settings.skip and recorded <= 0:
        raise InputError(
            f"it ran {window.ended} steps, so skipping {settings.skip} leaves none; "
            "--step-end says where a step ends"
        )
    if settings.steps and recorded < settings.steps:
        notes.setdefault(f"the script ended after {recorded} of the {settings.steps} steps")
    trace: Trace = tape.trace
    if isinstance(tape, CupyTape) and settings.device:
        if settings.device not in tape.traces:
            raise InputError(
                f"nothing ran on {settings.device}; choose from {', '.join(tape.traces)}"
            )
        trace = tape.traces[settings.device]
    if settings.fake and trace.device == "cpu":
        notes.setdefault(
            "the script never uses cuda, so this is what the CPU's operators would hold"
        )
    source = {**trace.source, "script": path.name}
    return replace(trace, source=source, notes=(*trace.notes, *notes))


def record_script(path: Path, settings: Settings) -> Trace:
    try:
        return _record(path, settings)
    except PlannerError as error:
        raise InputError(f"{path}: {error}") from None
