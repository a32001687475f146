"""Recording what a CuPy program asks of its memory pool."""

from collections import defaultdict
from typing import Any, Self

from planner.core.errors import InputError, import_extra
from planner.core.records import BufferRecord, tabulate
from planner.core.trace import Trace

POOL_ROUNDING = 512


def current_stream(cupy: Any) -> int:
    """The handle of this thread's stream. Without a driver there is only the default one."""
    try:
        return int(cupy.cuda.get_current_stream().ptr)
    except cupy.cuda.runtime.CUDARuntimeError:
        return 0


class _Requests:
    """One device's requests. Time counts them, so the nth buffer starts at n."""

    def __init__(self) -> None:
        self.buffers: list[BufferRecord] = []
        self.live: dict[int, BufferRecord] = {}
        self.streams = {0: 0}  # handles differ from run to run, so they are numbered

    def allocated(self, address: int, size: int, stream: int) -> None:
        self.freed(address)  # hooks belong to one thread, and miss a free on another
        now = len(self.buffers)
        number = self.streams.setdefault(stream, len(self.streams))
        self.live[address] = BufferRecord(f"a{now}", size, start=now, stream=number)
        self.buffers.append(self.live[address])

    def freed(self, address: int) -> None:
        if buffer := self.live.pop(address, None):
            buffer.end = len(self.buffers)

    def finished(self) -> list[BufferRecord]:
        for buffer in self.live.values():
            buffer.end, buffer.keep = len(self.buffers), True
        return self.buffers


def _hook(cupy: Any, devices: dict[int, _Requests]) -> Any:
    class Hook(cupy.cuda.MemoryHook):  # type: ignore[misc]
        name = f"planner.CupyTape.{id(devices)}"  # CuPy refuses two hooks of one name

        def malloc_postprocess(self, device_id: int, size: int, mem_ptr: int, **_: int) -> None:
            if mem_ptr:  # 0 for an empty or a failed request
                devices[device_id].allocated(mem_ptr, size, current_stream(cupy))

        def free_postprocess(self, device_id: int, mem_ptr: int, **_: int) -> None:
            if device_id in devices:
                devices[device_id].freed(mem_ptr)

    return Hook()


class CupyTape:
    """Records this thread's CuPy allocations inside a `with` block. The result is `trace`."""

    def __init__(self, name: str = "cupy") -> None:
        self._name = name
        self._cupy = import_extra("cupy", "cuda13")
        self._hook: Any = None
        self._traces: dict[str, Trace] | None = None

    def __enter__(self) -> Self:
        if self._hook is not None:
            raise InputError("this tape is recording already")
        self._devices: dict[int, _Requests] = defaultdict(_Requests)
        self._traces = None
        self._hook = _hook(self._cupy, self._devices).__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._hook.__exit__(*error)
        self._hook = None
        source = {"recorder": "cupy-hook", "cupy": self._cupy.__version__}
        self._traces = {
            f"cuda:{device}": Trace(
                *tabulate(requests.finished()),
                name=self._name,
                alignment=POOL_ROUNDING,
                device=f"cuda:{device}",
                source=source,
            )
            for device, requests in sorted(self._devices.items())
        }

    @property
    def traces(self) -> dict[str, Trace]:
        """A trace for each device that was asked for memory, by names such as `cuda:0`."""
        if self._traces is None:
            raise InputError("the tape has a trace only after its `with` block")
        return self._traces

    @property
    def trace(self) -> Trace:
        """The trace of the device with the highest peak."""
        if not self.traces:
            raise InputError(
                "no CuPy allocation was recorded: the tape sees only its own thread, "
                "and only requests to a cupy.cuda.MemoryPool"
            )
        return max(self.traces.values(), key=lambda trace: trace.live_bytes)
