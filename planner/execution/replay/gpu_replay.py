"""Runs a replay's fills, checks and copies with CuPy."""

from collections.abc import Callable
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

Failure = tuple[str, int, int]  # cause, buffer, step
# A block count and scalar arguments. CuPy passes scalars unchecked, as they are typed.
Launch = Callable[[int, tuple[np.uint64, np.uint64, np.uint64]], None]

# The layout of replay::Command in kernels/words.h.
COMMAND = np.dtype(
    [(name, "<i8") for name in ["action", "address", "size", "seed", "buffer", "step"]]
)
CHECK, FILL, SEND, FETCH, AWAIT = range(5)  # replay::Action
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
        sends = self.commands[self.commands["action"] == SEND]
        self.host_bytes = int((sends["seed"] + sends["size"]).max(initial=0))
        chunks = -(-self.commands["size"] // (8 * CHUNK_WORDS))
        self.first_chunk = np.concatenate([[0], np.cumsum(chunks)]).astype(np.int64)

    def run(self, launch: Launch, link: Callable[[int], None]) -> None:
        """Calls `launch` for each run of fills or of checks, and `link` for each other command."""
        action = self.commands["action"]
        edges = np.flatnonzero(np.diff(action, prepend=-1, append=-2))
        for first, last in pairwise(edges.tolist()):
            if action[first] in (CHECK, FILL):
                blocks = int(self.first_chunk[last] - self.first_chunk[first])
                launch(blocks, (np.uint64(first), np.uint64(last), np.uint64(CHUNK_WORDS)))
            else:
                for index in range(first, last):
                    link(index)

    def failure(self, first_failed: int) -> Failure | None:
        if first_failed == NO_FAILURE:
            return None
        command = self.commands[first_failed]
        return "wrong-bytes", int(command["buffer"]), int(command["step"])


class Link:
    """Copies between the arena and pinned memory, on a stream for each direction."""

    def __init__(self, cuda: Any, program: Program, arena_address: int) -> None:
        self._cuda, self._commands, self._arena = cuda, program.commands, arena_address
        self._compute = cuda.get_current_stream()
        self._streams = {way: cuda.Stream(non_blocking=True) for way in (SEND, FETCH)}
        self._host = cuda.PinnedMemory(program.host_bytes)
        self._done: dict[int, Any] = {}

    def __call__(self, index: int) -> None:
        action, address, size, operand, _, _ = self._commands[index].tolist()
        if action == AWAIT:
            self._compute.wait_event(self._done.pop(operand))
            return
        stream, runtime = self._streams[action], self._cuda.runtime
        device, host = self._arena + address, self._host.ptr + operand
        stream.wait_event(self._compute.record())
        if action == SEND:
            runtime.memcpyAsync(host, device, size, runtime.memcpyDeviceToHost, stream.ptr)
        else:
            runtime.memcpyAsync(device, host, size, runtime.memcpyHostToDevice, stream.ptr)
        self._done[index] = stream.record()

    def drain(self) -> None:
        """Neither end of a copy may be freed while it is in flight."""
        for stream in self._streams.values():
            stream.synchronize()


def run_on_gpu(trace: Trace, plan: Plan, compact: bool) -> Failure | None:
    """Raises MemoryError if the arena does not fit the device, or the host cannot pin enough."""
    failure, fields = replayer.program(trace, plan, compact)
    if failure:
        return failure
    program = Program(fields)
    cupy = import_cupy()
    tables = cupy.asarray(program.fields), cupy.asarray(program.first_chunk)
    outcome = cupy.array([0, NO_FAILURE], dtype=np.uint64)
    if program.arena_bytes > cupy.cuda.runtime.memGetInfo()[0]:
        raise MemoryError
    try:  # not from CuPy's pool, which would keep the arena from the rest of the program
        memory = cupy.cuda.MemoryPointer(cupy.cuda.Memory(program.arena_bytes), 0)
        link = Link(cupy.cuda, program, memory.ptr)
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise MemoryError from error
    arena = cupy.ndarray(program.arena_bytes, np.uint8, memory)
    memory.memset_async(0, program.arena_bytes)  # an earlier replay may have left the right bytes
    kernel = _kernel()
    try:
        program.run(
            lambda blocks, scalars: kernel(
                (blocks,), (THREADS,), (arena, *tables, outcome, *scalars)
            ),
            link,
        )
    finally:
        link.drain()
    return program.failure(int(outcome.get()[1]))
