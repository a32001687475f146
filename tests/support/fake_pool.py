"""A stand-in for CuPy's pool, which needs a driver: made-up addresses, and the same hook calls."""

from contextlib import contextmanager

import pytest


class _Chunk:
    def __init__(self, pool, address, size):
        self.pool, self.address, self.size = pool, address, size

    def __del__(self):
        self.pool.fire("free_postprocess", mem_size=self.size, mem_ptr=self.address)
        self.pool.unused.setdefault(self.size, []).append(self.address)


class FakePool:
    def __init__(self, cupy):
        self.cupy, self.device, self.top = cupy, 0, 2**40
        self.unused, self.requests = {}, []

    def fire(self, event, **arguments):
        for hook in self.cupy.cuda.memory_hook.get_memory_hooks().values():
            getattr(hook, event)(device_id=self.device, pmem_id=0, **arguments)

    def __call__(self, size):
        rounded, address, chunk = -(-size // 512) * 512, 0, None
        if size:
            self.requests.append(size)
            if not self.unused.get(rounded):
                self.unused[rounded] = [self.top]
                self.top += rounded
            address = self.unused[rounded].pop()
            chunk = _Chunk(self, address, rounded)
        self.fire("malloc_postprocess", size=size, mem_size=rounded, mem_ptr=address)
        memory = self.cupy.cuda.UnownedMemory(address, rounded, chunk, self.device)
        return self.cupy.cuda.MemoryPointer(memory, 0)


@contextmanager
def fake_pool():
    cupy = pytest.importorskip("cupy")
    pool = FakePool(cupy)
    with cupy.cuda.using_allocator(pool):
        yield pool
