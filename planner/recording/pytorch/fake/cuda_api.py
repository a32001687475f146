"""Answers to what a program asks of `torch.cuda`, for a card that is not there."""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from planner.core.cards import Card

_IDLE = (
    *("init", "synchronize", "set_device", "set_stream", "empty_cache", "ipc_collect"),
    *("manual_seed", "manual_seed_all", "seed", "seed_all", "set_rng_state", "set_rng_state_all"),
    *("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_accumulated_memory_stats"),
    *("set_per_process_memory_fraction", "set_device_index", "set_sync_debug_mode"),
)
_ZERO = (
    *("current_device", "current_device_index", "memory_allocated", "max_memory_allocated"),
    *("memory_reserved", "max_memory_reserved"),
)
_DEVICE_POSITIONS = {"device": 0, "_parse_to": 0, "to": 1, "cuda": 1}


class _Queue:
    """A stream or an event. Nothing runs, so there is never anything to wait for."""

    device = torch.device("cuda", 0)
    cuda_stream = stream_id = priority = 0

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __enter__(self) -> "_Queue":
        return self

    def _ignore(self, *_: Any, **__: Any) -> None:
        pass

    __exit__ = record = wait = wait_event = wait_stream = synchronize = _ignore

    def record_event(self, event: "_Queue | None" = None) -> "_Queue":
        return event or _Queue()

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def elapsed_time(self, _: Any) -> float:
        return 1.0


class NumberedDevices(TorchFunctionMode):
    """A bare number names a GPU, but PyTorch's C++ looks for a real one to learn its kind."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if type(kwargs.get("device")) is int:
            kwargs = kwargs | {"device": f"cuda:{kwargs['device']}"}
        at = _DEVICE_POSITIONS.get(getattr(func, "__name__", ""), len(args))
        if at < len(args) and type(args[at]) is int:
            args = *args[:at], f"cuda:{args[at]}", *args[at + 1 :]
        return func(*args, **kwargs)


def _generators_on_the_host() -> type:
    generator = torch.Generator

    class AnyGenerator(type(generator)):  # type: ignore[misc]
        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, generator)

        def __call__(cls, device: Any = None) -> torch.Generator:
            return generator()

    return AnyGenerator("Generator", (generator,), {})


def _answers(card: Card) -> dict[str, Any]:
    major, minor = card.capability
    properties = SimpleNamespace(
        name=card.name.upper(),
        major=major,
        minor=minor,
        total_memory=card.memory_bytes,
        is_integrated=False,
        multi_processor_count=card.multiprocessors,
        memory_bus_width=4000,  # in bits, and the clock in kHz: together they give the bandwidth
        memory_clock_rate=card.gigabytes_per_second * 1000,
    )
    gpus = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    answers: dict[str, Any] = dict.fromkeys(_IDLE) | dict.fromkeys(_ZERO, 0)
    return answers | {
        "is_available": True,
        "is_bf16_supported": True,
        "is_tf32_supported": major >= 8,
        "is_current_stream_capturing": False,
        "device_count": gpus,
        "current_accelerator": torch.device("cuda"),
        "get_device_name": properties.name,
        "get_device_capability": card.capability,
        "get_device_properties": properties,
        "mem_get_info": (card.memory_bytes, card.memory_bytes),
        "memory_stats": defaultdict(int),
        "memory_summary": "",
        "get_rng_state": torch.get_rng_state(),
        "get_rng_state_all": [torch.get_rng_state()] * gpus,
        "current_stream": _Queue(),
        "default_stream": _Queue(),
        "stream": nullcontext(),
    }


@contextmanager
def answering_as(card: Card) -> Iterator[None]:
    def always(answer: Any) -> Any:
        return lambda *_, **__: answer

    stand_ins = {name: always(answer) for name, answer in _answers(card).items()}
    stand_ins |= dict.fromkeys(("Stream", "Event", "device", "device_of", "device_index"), _Queue)
    with ExitStack() as stack:
        for module in (torch.cuda, torch.cuda.memory, torch.cuda.random, torch.accelerator):
            for name in stand_ins.keys() & vars(module).keys():
                stack.enter_context(patch.object(module, name, stand_ins[name]))
        stack.enter_context(patch.object(torch, "Generator", _generators_on_the_host()))
        stack.enter_context(patch.multiple(torch, Stream=_Queue, Event=_Queue))
        stack.enter_context(patch.object(torch.Tensor, "record_stream", always(None)))
        stack.enter_context(patch.object(torch.Tensor, "pin_memory", lambda tensor, *_: tensor))
        stack.enter_context(patch("torch.backends.cudnn.is_acceptable", always(False)))
        ranges: Any = dict.fromkeys(("range_push", "range_pop", "mark"), always(0))
        stack.enter_context(patch.multiple(torch.cuda.nvtx, **ranges))
        if torch.version.cuda is None:  # libraries read it to learn which types the card has
            stack.enter_context(patch.object(torch.version, "cuda", "13.0"))
        yield
