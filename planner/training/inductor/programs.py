"""Builds a graph's program, in which a repeated kernel computes what its first run did."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any

import torch

from planner.core.errors import InputError
from planner.pytorch_internals.compiler import Compiled, fake_mode, symbol_of
from planner.training.inductor.reading import Reader
from planner.training.rewrites import loops
from planner.training.step.program import Kernel, Program, Value
from planner.training.tensors import Draw, allocated_bytes, copy_of, random_state

_COPIED_SHARE = 1 / 128  # of the bytes that the forward pass makes, for copies of its inputs
_SMALL_BYTES = 2**13  # for a loop's scalars, each of which takes a whole block
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def build_program(
    compiled: Compiled, args: Sequence[Any], device: torch.device, watched: Collection[int]
) -> Program:
    """Its workspaces are estimates, and it allocates nothing.

    `watched` are the places of the inputs that are copied if the call is about to write them.
    """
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
        forward_kernels = len(reader.kernels)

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

    recorded = Program(
        reader.values,
        reader.namespace | {"Draw": Draw, "copy_of": copy_of},
        reader.gpu,
        inputs,
        reader.kernels[:forward_kernels],
        outputs,
        tangents,
        reader.kernels[forward_kernels:],
        gradients,
        checkpoints=frozenset(),
        written=frozenset(name for names in reader.updates.values() for name in names),
    )
    # Autograd refuses a backward pass after a write to what it saved, and so can we. Nobody
    # expects that of any other input, unless it is a weight.
    trusted = {
        name for name, arg in zip(inputs, args, strict=True) if name in checked or _is_stable(arg)
    }
    trusted.update(inputs[at] for at in watched)
    return _repeatable(recorded, reader, set(inputs) - trusted | recorded.written)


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


def _repeatable(recorded: Program, reader: Reader, changing: set[str]) -> Program:
    """A repeat reads a copy of each small input that may change, and draws from saved state.

    A kernel that reads a large such input runs once.
    """
    made = recorded.bytes_of(name for kernel in recorded.forward for name in kernel.makes)
    copied, total = set(), 0
    for name in sorted(changing, key=lambda name: (reader.values[name].size, name)):
        total += reader.values[name].size
        if total <= made * _COPIED_SHARE:
            copied.add(name)

    forward: list[Kernel] = []
    copies: dict[str, str] = {}  # of each input as it is now
    helpers: set[str] = set()
    firsts: dict[str, Kernel] = {}  # each random kernel as it was, by the value of its state

    def add_helper(name: str, code: str, reads: tuple[str, ...], value: Value) -> str:
        made = reader.new_value(value)
        forward.append(Kernel(name, f"{made} = {code}", reads, (made,), once=True))
        helpers.add(made)
        return made

    for at, kernel in enumerate(recorded.forward):
        unstable, updates = changing.intersection(kernel.reads), reader.updates.get(at, [])
        again, state_bytes = kernel, 0
        if kernel.random:
            state_bytes = allocated_bytes(random_state(reader.random_devices[at]), reader.device)
        too_small = kernel.random and recorded.bytes_of(kernel.makes) <= max(2 * state_bytes, 4096)
        if kernel.once or too_small or unstable - copied:
            kernel = replace(kernel, once=True)
        elif unstable or kernel.random:
            for name in sorted(unstable.difference(copies)):
                copies[name] = add_helper("copy", f"copy_of({name})", (name,), reader.values[name])
            again = _reading_copies(kernel, {name: copies[name] for name in unstable}, updates)
            if kernel.random:
                device = str(reader.random_devices[at])
                draw = add_helper("random state", f"Draw({device!r})", (), Value(state_bytes))
                results = ", ".join(kernel.makes)
                tries = f"{again.code}\n{draw}.matches({results})"
                again = replace(
                    again,
                    code=f"for _ in {draw}.repeats():\n{indent(tries, ' ')}",
                    reads=(*again.reads, draw),
                    workspace=again.workspace + state_bytes,
                )
                firsts[draw] = kernel
                code = f"{kernel.code}\n{draw}.first({results})"
                kernel = replace(kernel, code=code, reads=(*kernel.reads, draw))
            kernel = replace(kernel, again=again)
        forward.append(kernel)
        for name in updates:
            copies.pop(name, None)

    backward = [
        replace(kernel, once=True)
        if kernel.random or changing.intersection(kernel.reads)
        else kernel
        for kernel in recorded.backward
    ]
    checkpoints = _checkpoints(forward, backward) - set(recorded.tangents)
    idle = helpers - checkpoints

    def settled(kernel: Kernel) -> Kernel:
        """One that no backward pass needs is never repeated, and needs no helpers."""
        if not idle.intersection(kernel.repeat.reads):
            return kernel
        plain = next((firsts[name] for name in kernel.reads if name in firsts), kernel)
        return replace(plain, once=True, again=None)

    forward = [settled(kernel) for kernel in forward if not idle.intersection(kernel.makes)]
    return replace(
        recorded, forward=forward, backward=backward, checkpoints=checkpoints, plain=recorded
    )


def in_parts(program: Program, count: int, unsplit: Program | None) -> Program:
    """Each of its loops runs in that many parts."""

    def rewritten(kernel: Kernel) -> Kernel:
        if not (loop := kernel.loop):
            return kernel
        rows = loops.part_rows(loop.rows, count)
        part_bytes = -(-loop.whole_bytes * rows // loop.rows)
        return replace(
            kernel,
            name=f"in {-(-loop.rows // rows)} parts",
            code=f"with in_parts({count}, retrying):\n{indent(kernel.code, ' ')}",
            cost=kernel.cost + loop.part_cost * (-(-loop.rows // rows) - 1),
            workspace=loop.fixed_bytes + max(part_bytes - loop.late_bytes, 0) + _SMALL_BYTES,
            again=kernel.again and rewritten(kernel.again),
        )

    return replace(
        program,
        namespace=program.namespace | {"in_parts": loops.parts},
        forward=list(map(rewritten, program.forward)),
        backward=list(map(rewritten, program.backward)),
        plain=(unsplit.plain or unsplit) if unsplit else _as_if_unsplit(program),
    )


def _as_if_unsplit(program: Program) -> Program:
    """For its time. The backward pass of a split program makes the forward loops again."""
    plain = program.plain or program
    if not plain.backward:
        return plain
    return replace(plain, forward=[replace(k, cost=0) if k.loop else k for k in plain.forward])


def _reading_copies(kernel: Kernel, copies: dict[str, str], updates: Sequence[str]) -> Kernel:
    """What the kernel would write into an input goes into a second copy, which is thrown away."""
    names = copies | {name: f"spare{name}" for name in updates}
    lines = [f"spare{name} = copy_of({copies[name]})" for name in updates]
    lines.append(re.sub(r"\b_v\d+\b", lambda found: names.get(found[0], found[0]), kernel.code))
    lines += [f"del spare{name}" for name in updates]
    reads = tuple(copies.get(name, name) for name in kernel.reads)
    return replace(kernel, code="\n".join(lines), reads=reads)


def _checkpoints(forward: Sequence[Kernel], backward: Sequence[Kernel]) -> frozenset[str]:
    needed = {name for kernel in backward for name in kernel.reads}
    needed.difference_update(name for kernel in backward for name in kernel.makes)
    for kernel in reversed(forward):
        if not kernel.once and needed.intersection(kernel.makes):
            needed.difference_update(kernel.makes)
            needed.update(kernel.repeat.reads)
    return frozenset(needed)
