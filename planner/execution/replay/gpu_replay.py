"""Runs a replay's fills and checks with CuPy."""

from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from itertools import pairwise
from typing import Any

import numpy as np

from planner._native import replayer
from planner.core.columns import Column
from planner.core.plan import Plan
from planner.core.trace import Trace
from planner.execution.gpu import import_cupy

Loss = tuple[str, int, int]  # cause, buffer, step

# The layout of replay::Command in kernels/words.h.
COMMAND = np.dtype(
    [(name, "<i8") for name in ["fills", "address", "size", "seed", "buffer", "step"]]
)
THREADS = 256
CHUNK_WORDS = 32 * THREADS
NO_FAILURE = 2**64 - 1


def kernel_source() -> str:
    folder = files("planner.execution.replay") / "kernels"
    return "\n".join((folder / name).read_text() for name in ("words.h", "replay.cu"))


@cache
def _kernel() -> Any:
    return import_cupy().RawKernel(kernel_source(), "run_commands")


class Program:
    """Commands, cut into chunks for thread blocks and into runs that one launch can do."""

    def __init__(self, fields: Column) -> None:
        self.fields = fields
        self.commands = fields.view(COMMAND)
        self.arena_bytes = int((self.commands["address"] + self.commands["size"]).max(initial=8))
        chunks = -(-self.commands["size"] // (8 * CHUNK_WORDS))
        self.first_chunk = np.concatenate([[0], np.cumsum(chunks)]).astype(np.int64)

    def launches(self) -> Iterator[tuple[int, tuple[np.uint64, np.uint64, np.uint64]]]:
        """Each one's block count and scalar arguments. CuPy passes scalars unchecked, as typed."""
        edges = np.flatnonzero(np.diff(self.commands["fills"], prepend=-1, append=-2))
        for first, last in pairwise(edges.tolist()):
            blocks = int(self.first_chunk[last] - self.first_chunk[first])
            yield blocks, (np.uint64(first), np.uint64(last), np.uint64(CHUNK_WORDS))

    def loss(self, first_failed: int) -> Loss | None:
        if first_failed == NO_FAILURE:
            return None
        command = self.commands[first_failed]
        return "wrong-bytes", int(command["buffer"]), int(command["step"])


def run_on_gpu(trace: Trace, plan: Plan, compact: bool) -> Loss | None:
    """Raises MemoryError if the arena does not fit the device."""
    loss, fields = replayer.program(trace, plan, compact)
    if loss:
        return loss
    program = Program(fields)
    cupy = import_cupy()
    tables = cupy.asarray(program.fields), cupy.asarray(program.first_chunk)
    outcome = cupy.array([0, NO_FAILURE], dtype=np.uint64)
    if program.arena_bytes > cupy.cuda.runtime.memGetInfo()[0]:
        raise MemoryError
    try:  # not from CuPy's pool, which would keep the arena from the rest of the program
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(program.arena_bytes), 0)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise MemoryError from error
    arena = cupy.ndarray(program.arena_bytes, np.uint8, memory)
    memory.memset_async(0, program.arena_bytes)  # an earlier replay may have left the right bytes
    kernel = _kernel()
    for blocks, scalars in program.launches():
        kernel((blocks,), (THREADS,), (arena, *tables, outcome, *scalars))
    return program.loss(int(outcome.get()[1]))
