"""Whatever a step changes, `optimize` puts it back or names it."""

import array
import collections
import contextvars
import ctypes
import functools
import io
import itertools
import queue
import sys
import threading
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

import planner
from planner.execution.pytorch.undo import saved_bytes

pytestmark = pytest.mark.filterwarnings("error:.*cannot undo")

CALLS = 0


class Slotted:
    __slots__ = ("count", "extra")

    def __init__(self):
        self.count = 0

    def __call__(self):
        self.count += 1 + hasattr(self, "extra")
        self.extra = True
        return self.count


class Guarded:
    def __init__(self):
        self.lock, self.output, self.count = threading.Lock(), sys.stdout, 0

    def __call__(self):
        with self.lock:
            self.count += 1
        return self.count


def on_a_class():
    class Counter:
        count = 0

        @classmethod
        def tick(cls):
            cls.count += 1
            return cls.count

    return Counter.tick


def in_a_global():
    global CALLS
    CALLS = 0

    def tick():
        global CALLS
        CALLS += 1
        return CALLS

    return tick


def in_a_module():
    settings = types.ModuleType("my_settings")
    return lambda: setattr(settings, "n", getattr(settings, "n", 0) + 1) or settings.n


def on_a_function():
    def tick(seen=[]):  # noqa: B006
        seen.append(1)
        tick.total = getattr(tick, "total", 0) + len(seen)
        return tick.total

    return tick


def in_an_element(make):
    def build():
        values = make()

        def tick():
            values[0] += 1
            return float(values[0])

        return tick

    return build


def drawn_from(make):
    def build():
        source = make()
        return lambda: repr(next(source))

    return build


def by_an_old_address():
    weight = torch.zeros(4)
    address = weight.data_ptr()

    def tick():
        ctypes.c_float.from_address(address).value += 1
        return weight.tolist()

    return tick


def in_a_hook():
    weight = nn.Parameter(torch.ones(4))

    def tick():
        weight.register_hook(lambda gradient: gradient * 2)
        weight.sum().backward()
        return weight.grad.tolist()

    return tick


def in_a_subclass():
    weight = type("Tagged", (nn.Parameter,), {})(torch.ones(4))
    return lambda: weight.sum().backward() or weight.grad.tolist()


def in_a_flag():
    weight = nn.Parameter(torch.ones(4))
    return lambda: weight.requires_grad_(not weight.requires_grad).requires_grad


def in_a_history():
    weight, total = nn.Parameter(torch.ones(4)), torch.zeros(4)
    return lambda: (total.requires_grad, total.add_(weight).tolist())


def in_a_new_class():
    layer = nn.Linear(2, 2)

    def tick():
        name = type(layer).__name__
        parametrize.register_parametrization(layer, "weight", nn.Tanh())
        return name, len(layer.parametrizations.weight)

    return tick


def in_a_cache():
    counter = functools.cache(lambda: [0])
    return lambda: counter().append(1) or len(counter())


def in_a_library_object():
    engine = torch.quasirandom.SobolEngine(2, scramble=True, seed=0)
    return lambda: engine.draw(2).tolist()


def in_a_sparse_gradient():
    table = nn.Embedding(8, 2, sparse=True)
    table(torch.tensor([0])).sum().backward()
    return lambda: (
        table(torch.tensor([3])).sum().backward() or table.weight.grad.to_dense().tolist()
    )


def in_a_thread_local():
    local = threading.local()
    return lambda: setattr(local, "n", getattr(local, "n", 0) + 1) or local.n


def behind_weak_references():
    counts = weakref.WeakKeyDictionary({Slotted: 0})
    return lambda: counts.update({Slotted: counts[Slotted] + 1}) or counts[Slotted]


def in_a_text_buffer():
    text = io.StringIO()
    return lambda: text.write("x") and text.getvalue()


UNDONE = {
    "slots": Slotted,
    "beside-a-lock": Guarded,
    "class": on_a_class,
    "global": in_a_global,
    "module": in_a_module,
    "function": on_a_function,
    "bytearray": in_an_element(lambda: bytearray(4)),
    "array": in_an_element(lambda: array.array("d", [0])),
    "ctypes": in_an_element(ctypes.c_int * 4),
    "counter": in_an_element(collections.Counter),
    "strided": in_an_element(lambda: np.zeros(8)[::2]),
    "count": drawn_from(itertools.count),
    "cycle": drawn_from(lambda: enumerate(itertools.cycle("abc"))),
    "list-iterator": drawn_from(lambda: iter([1, 2])),
    "address": by_an_old_address,
    "hook": in_a_hook,
    "subclass": in_a_subclass,
    "flag": in_a_flag,
    "history": in_a_history,
    "parametrization": in_a_new_class,
    "cache": in_a_cache,
    "sobol": in_a_library_object,
    "sparse": in_a_sparse_gradient,
    "thread-local": in_a_thread_local,
    "weak": behind_weak_references,
    "text": in_a_text_buffer,
}


def as_step(tick):
    return lambda: (tick(), torch.ones(4).sum().item())[0]


@pytest.mark.filterwarnings("ignore:.*not in its plan")
@pytest.mark.parametrize("build", UNDONE.values(), ids=UNDONE)
def test_the_first_calls_are_as_if_there_had_been_no_rehearsal(build):
    plain = as_step(build())
    wanted = [plain(), plain()]
    assert wanted[0] != wanted[1]
    lean = planner.optimize(as_step(build()))
    assert [lean(), lean()] == wanted


def test_pytorchs_settings_are_put_back():
    def step():
        torch.set_default_dtype(torch.float64)
        torch.use_deterministic_algorithms(True)
        return torch.ones(4).sum()

    planner.optimize(step)
    assert torch.get_default_dtype() == torch.float32
    assert not torch.are_deterministic_algorithms_enabled()


def batches():
    while True:
        yield from range(3)


def in_a_context():
    count = contextvars.ContextVar("count", default=0)
    return lambda: count.set(count.get() + 1) and None


def in_a_queue():
    items = queue.Queue()
    return lambda: items.put(1)


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (drawn_from(batches), r"generator \(batches\)"),
        (drawn_from(lambda: enumerate(batches())), "enumerate"),
        (drawn_from(lambda: iter(DataLoader(range(9)))), "_SingleProcessDataLoaderIter"),
        (in_a_queue, "Queue"),
        (in_a_context, "ContextVar"),
    ],
)
def test_what_cannot_be_put_back_is_named(build, name):
    with pytest.warns(UserWarning, match=f"cannot undo what that did to a {name}") as said:
        planner.optimize(as_step(build()))
    assert said[0].filename == __file__


def test_files_that_the_step_writes_are_named(tmp_path):
    with (tmp_path / "log").open("w") as log, pytest.warns(UserWarning) as said:
        planner.optimize(as_step(lambda: log.write("x") + (tmp_path / "last").write_text("x")))
    assert "a TextIOWrapper" in str(said[0].message)
    assert f"the file {tmp_path / 'last'}" in str(said[0].message)


def test_what_is_too_large_to_copy_is_watched(monkeypatch):
    monkeypatch.setattr(saved_bytes, "_COPY_ALLOWANCE", 0)
    data, weight = np.arange(64), torch.zeros(4)
    with warnings.catch_warnings(action="error"):
        planner.optimize(lambda: weight.add_(data[1]))
    assert weight.tolist() == [0] * 4
    with pytest.warns(UserWarning, match=r"an array of shape \(64,\)"):
        planner.optimize(as_step(lambda: np.random.shuffle(data)))


def test_nothing_is_said_of_what_the_step_only_could_have_changed():
    idle = batches(), queue.Queue(), iter(DataLoader(range(9)))
    with warnings.catch_warnings(action="error"):
        planner.optimize(as_step(lambda: len(idle)))
