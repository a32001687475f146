"""CuPy's streams, events and copies on host memory, at the two extremes of timing.

Work runs only when something waits for it. With `eager_copies`, a copy instead runs as soon as its
own stream lets it. A missing wait therefore gives wrong bytes one way or the other.
"""

import ctypes
from collections import deque
from functools import partial
from types import SimpleNamespace


class _Stream:
    def __init__(self):
        self.queue, self.finished, self.ptr = deque(), 0, self

    def run_until(self, count):
        while self.finished < count:
            self.finished += 1
            self.queue.popleft()()

    def record(self):
        return partial(self.run_until, self.finished + len(self.queue))

    def wait_event(self, event):
        self.queue.append(event)

    def synchronize(self):
        self.record()()


class LazyCuda:
    def __init__(self, eager_copies):
        self.compute, self._eager = _Stream(), eager_copies
        self.runtime = SimpleNamespace(
            memcpyAsync=self._copy, memcpyDeviceToHost=2, memcpyHostToDevice=1
        )

    def get_current_stream(self):
        return self.compute

    def Stream(self, non_blocking):  # noqa: N802
        assert non_blocking
        return _Stream()

    def PinnedMemory(self, size):  # noqa: N802
        memory = ctypes.create_string_buffer(size)
        return SimpleNamespace(memory=memory, ptr=ctypes.addressof(memory))

    def _copy(self, target, source, size, kind, stream):
        assert stream is not self.compute
        stream.queue.append(partial(ctypes.memmove, target, source, size))
        if self._eager:
            stream.synchronize()
