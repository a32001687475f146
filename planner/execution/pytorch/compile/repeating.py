"""Builds a graph's program, in which a repeated step computes what its first run did."""

import re
from collections.abc import Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any

import torch

from planner.core.errors import InputError
from planner.execution.pytorch.compile.program import Program, Step, Value
from planner.execution.pytorch.compile.reading import Reader
from planner.execution.pytorch.compile.tensors import HELPERS, allocated_bytes, random_state
from planner.pytorch_internals.compiler import Compiled, fake_mode, symbol_of

_COPIED_SHARE = 1 / 128  # of the bytes that the forward pass makes, for copies of its inputs
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def build_program(
    compiled: Compiled, args: Sequence[Any], device: torch.device, rereading: bool = False
) -> Program:
    reader = Reader(device)
    with fake_mode(), torch.no_grad():
        bound = [reader.new_input(_fake_at(arg, {})) for arg in args]
        inputs = [reader.render(template) for template, _ in bound]
        returned = reader.read(compiled.forward, "f_", bound)
        visible = len(returned) - compiled.saved
        results, saved = returned[:visible], returned[visible:]
        # Autograd keeps the numbers among what is saved. The tensors stay with us.
        numbers = ["..." if isinstance(fake, torch.Tensor) else text for text, fake in saved]
        reader.hand_over([*(text for text, _ in results), *numbers], True, inputs)
        outputs = [reader.value_behind(fake) for _, fake in results]
        checked = {reader.value_behind(fake) for _, fake in saved}
        forward_steps = len(reader.steps)

        tangents: list[str] = []
        gradients: list[str | None] = []
        if compiled.backward:
            sizes = _sizes_of_symbols(compiled, args)
            examples = list(compiled.backward.examples.values())[compiled.saved :]
            given = [reader.new_input(_fake_at(example, sizes), False) for example in examples]
            tangents = [reader.render(template) for template, _ in given]
            saved.sort(key=lambda entry: not isinstance(entry[1], int | float))
            returned = reader.read(compiled.backward, "b_", saved + given)
            reader.hand_over([template for template, _ in returned], False, ())
            gradients = [reader.value_behind(fake) for _, fake in returned]
    reader.measure_workspaces()

    recorded = Program(
        reader.values,
        reader.namespace | HELPERS,
        reader.gpu,
        inputs,
        reader.steps[:forward_steps],
        outputs,
        tangents,
        reader.steps[forward_steps:],
        gradients,
        seeds=frozenset(),
        written=frozenset(name for names in reader.updates.values() for name in names),
    )
    # Autograd refuses a backward pass after a write to what it saved, and so can we. Nobody
    # expects that of any other input, unless it is a weight.
    trusted = {
        name for name, arg in zip(inputs, args, strict=True) if name in checked or _is_stable(arg)
    }
    return _repeatable(recorded, reader, set(inputs) - trusted | recorded.written, rereading)


def _is_stable(arg: Any) -> bool:
    if not isinstance(arg, torch.Tensor):
        return True
    return isinstance(arg, torch.nn.Parameter) or (arg.requires_grad and arg.is_leaf)


def _sizes_of_symbols(compiled: Compiled, args: Sequence[Any]) -> dict[Any, Any]:
    sizes: dict[Any, Any] = {}
    for example, arg in zip(compiled.forward.examples.values(), args, strict=False):
        is_tensor = isinstance(example, torch.Tensor)
        pairs = zip(example.shape, arg.shape, strict=True) if is_tensor else [(example, arg)]
        sizes |= {symbol_of(size): value for size, value in pairs if isinstance(size, _SYMBOLIC)}
    return sizes


def _fake_at(example: Any, sizes: dict[Any, Any]) -> Any:
    def concrete(size: Any) -> int:
        try:
            return int(symbol_of(size).subs(sizes)) if isinstance(size, _SYMBOLIC) else size
        except TypeError:
            raise InputError(
                "planner.compile cannot plan results whose sizes depend on data"
            ) from None

    if not isinstance(example, torch.Tensor):
        return example
    shape, strides = (
        [concrete(size) for size in part] for part in (example.shape, example.stride())
    )
    return torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)


def _repeatable(recorded: Program, reader: Reader, changing: set[str], rereading: bool) -> Program:
    """A repeat reads a copy of each small input that may change, and draws from saved state.

    A step that reads a large such input runs once, unless `rereading`. A write to that input
    before the backward pass is then an error, as it is for a weight.
    """
    made = recorded.bytes_of(name for step in recorded.forward for name in step.makes)
    copied, total = set(), 0
    for name in sorted(changing, key=lambda name: (reader.values[name].size, name)):
        total += reader.values[name].size
        if total <= made * _COPIED_SHARE:
            copied.add(name)
    if rereading:
        changing = copied | recorded.written

    forward: list[Step] = []
    copies: dict[str, str] = {}  # of each input as it is now
    helpers: set[str] = set()

    def add_helper(name: str, code: str, reads: tuple[str, ...], value: Value) -> str:
        made = reader.new_value(value)
        forward.append(Step(name, f"{made} = {code}", reads, (made,), once=True))
        helpers.add(made)
        return made

    for at, step in enumerate(recorded.forward):
        unstable, updates = changing.intersection(step.reads), reader.updates.get(at, [])
        again, state_bytes = step, 0
        if step.random:
            state_bytes = allocated_bytes(random_state(reader.random_devices[at]), reader.device)
        too_small = step.random and recorded.bytes_of(step.makes) <= max(2 * state_bytes, 4096)
        if step.once or too_small or unstable - copied:
            step = replace(step, once=True)
        elif unstable or step.random:
            for name in sorted(unstable.difference(copies)):
                copies[name] = add_helper("copy", f"copy_of({name})", (name,), reader.values[name])
            again = _reading_copies(step, {name: copies[name] for name in unstable}, updates)
            if step.random:
                device = f"device({str(reader.random_devices[at])!r})"
                state = add_helper(
                    "random state", f"random_state({device})", (), Value(state_bytes)
                )
                code = f"with drawing_from({state}, {device}):\n{indent(again.code, ' ')}"
                workspace = again.workspace + state_bytes
                again = replace(again, code=code, reads=(*again.reads, state), workspace=workspace)
            step = replace(step, again=again)
        forward.append(step)
        for name in updates:
            copies.pop(name, None)

    backward = [
        replace(step, once=True) if step.random or changing.intersection(step.reads) else step
        for step in recorded.backward
    ]
    seeds = _seeds(forward, backward) - set(recorded.tangents)
    idle = helpers - seeds
    forward = [
        replace(step, once=True, again=None) if idle.intersection(step.repeat.reads) else step
        for step in forward
        if not idle.intersection(step.makes)
    ]
    return replace(recorded, forward=forward, backward=backward, seeds=seeds, recorded=recorded)


def _reading_copies(step: Step, copies: dict[str, str], updates: Sequence[str]) -> Step:
    """What the step would write into an input goes into a second copy, which is thrown away."""
    names = copies | {name: f"spare{name}" for name in updates}
    lines = [f"spare{name} = copy_of({copies[name]})" for name in updates]
    lines.append(re.sub(r"\b_v\d+\b", lambda found: names.get(found[0], found[0]), step.code))
    lines += [f"del spare{name}" for name in updates]
    reads = tuple(copies.get(name, name) for name in step.reads)
    return replace(step, code="\n".join(lines), reads=reads)


def _seeds(forward: Sequence[Step], backward: Sequence[Step]) -> frozenset[str]:
    needed = {name for step in backward for name in step.reads}
    needed.difference_update(name for step in backward for name in step.makes)
    for step in reversed(forward):
        if not step.once and needed.intersection(step.makes):
            needed.difference_update(step.makes)
            needed.update(step.repeat.reads)
    return frozenset(needed)
