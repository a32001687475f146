"""One run of a compiled graph: its variables, and the kernels that it executes."""

import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from planner.pytorch_internals import compiler, eager
from planner.training.runtime.memory import Guard
from planner.training.runtime.pinned import PinnedPool
from planner.training.runtime.transfers import Fetch, HostCopy, send
from planner.training.runtime.weights import HostView, Streamer, modified_error
from planner.training.step.program import Instruction, Kernel, Program
from planner.training.step.script import on_host
from planner.training.tensors import copy_of, key_of


class Run:
    """Autograd keeps it alive for as long as a backward pass may come."""

    def __init__(
        self, program: Program, args: Sequence[Any], guard: Guard, pool: PinnedPool
    ) -> None:
        self.program, self._guard, self._pool = program, guard, pool
        self.values: dict[str, Any] = dict(zip(program.inputs, args, strict=True))
        # A plan may send an input to the host and drop it before the forward pass is over.
        self._given = {name: self.values[name] for name in program.checkpoints & self.values.keys()}
        self._helpers = {"send": partial(send, pool=pool), "retrying": guard.making_gaps}
        self.values |= self._helpers
        # Values that are not on the device. A kernel that reads one brings it back.
        self.absent: dict[str, HostCopy | HostView | Fetch] = {}
        self.reading: Collection[str] = ()
        self.fetched: Sequence[str] = ()  # inputs that are copies of weights from elsewhere
        self.is_finished = False
        self._owned: set[str] = set()
        self._versions: dict[str, tuple[Tensor, int]] = {}

    def execute(self, instructions: Sequence[Instruction]) -> None:
        guard, values, namespace, gpu = (
            self._guard,
            self.values,
            self.program.namespace,
            self.program.gpu,
        )
        with nullcontext() if gpu is None else torch.cuda.device(gpu):
            for code, reads, takes, leaves, kernel in instructions:
                self.reading = reads
                if self.absent:
                    self._bring_back(reads)
                if guard.bound + takes > (guard.budget or 0):
                    guard.admit(takes)
                if kernel.tuned is not None and id(kernel.tuned) not in _have_run:
                    self._limit_tuning(kernel.tuned, takes)
                try:
                    exec(code, namespace, values)
                except torch.OutOfMemoryError:
                    failed = True
                else:
                    failed = False
                if failed:  # outside the handler, whose traceback holds the kernel's tensors
                    guard.retrying(partial(self._again, code, kernel))
                guard.bound += leaves
        self.reading = ()

    def _again(self, code: CodeType, kernel: Kernel) -> None:
        """The try that failed may have left some of its results."""
        for name in set(kernel.makes).difference(kernel.reads):
            self.values.pop(name, None)
        exec(code, self.program.namespace, self.values)

    def _limit_tuning(self, kernel: Any, takes: int) -> None:
        _have_run.add(id(kernel))
        weakref.finalize(kernel, _have_run.discard, id(kernel))
        guard = self._guard
        extra = compiler.tuning_bytes(
            kernel, takes + self.program.bytes_of(self.reading), guard.device
        )
        if extra and (guard.budget is None or guard.refresh() + takes + extra > guard.budget):
            compiler.forgo_tuning(kernel)

    def _bring_back(self, names: Sequence[str]) -> None:
        for name in names:
            if name in self.absent:
                if not isinstance(self.absent[name], Fetch):
                    self._guard.admit(size := self.program.most_bytes_of(name))
                    self._guard.bound += size
                self.values[name] = self._guard.retrying(self.absent[name].fetch).wait()
                del self.absent[name]

    def forward_results(self, streamer: Streamer) -> list[Any]:
        """It lets go of what others own, so that it can tell when it is the last to hold one."""
        results, program, values = list(self.values.pop("results")), self.program, self.values
        for name, result in zip(program.outputs, results, strict=False):
            if (
                name in program.checkpoints
                and isinstance(result, Tensor)
                and name not in program.inputs
            ):
                self._watch(name, result.detach())
        given, self._given = self._given, {}
        for name, value in given.items():
            if not isinstance(value := values.get(name, value), Tensor):
                continue
            if name in self.fetched and (weight := streamer.weight_behind(value)) is not None:
                self.absent[name] = HostView(streamer, weight, values.pop(name))
                self._watch(name, weight)
            elif isinstance(value, torch.nn.Parameter):
                self._watch(name, value)
            else:
                self._watch(name, alias := value.detach())
                if name in values:
                    values[name] = alias
        return results

    def _watch(self, name: str, tensor: Tensor) -> None:
        self._versions[name] = tensor, eager.version_of(tensor)

    def sole_inputs(self, names: Collection[str]) -> dict[str, Tensor]:
        held = {name: self._versions[name][0] for name in self._versions.keys() & names}
        return {
            name: tensor
            for name, tensor in held.items()
            if not isinstance(tensor, torch.nn.Parameter) and eager.is_sole_user(tensor)
        }

    def own(self, names: Collection[str]) -> None:
        """Nobody else can write these any more."""
        self.check_versions(names)
        for name in names:
            del self._versions[name]
        self._owned.update(names)

    def check_versions(self, names: Collection[str] | None = None) -> None:
        for name in self._versions if names is None else names:
            tensor, version = self._versions[name]
            if eager.version_of(tensor) != version:
                raise modified_error(tensor)

    def before_writes(self, storages: set[int]) -> None:
        """Copies the inputs that it still needs and that a later part of the call will change."""
        for name in self.program.checkpoints.intersection(self.program.inputs, self.values):
            old = self.values[name]
            if isinstance(old, Tensor) and name not in self.fetched and key_of(old) in storages:
                if sending := self.values.get(on_host(name)):
                    sending.finish_sending()
                self.values[name] = copy_of(old)
                self._versions.pop(name, None)

    def idle(self) -> Iterator[tuple[str, int]]:
        """The values whose memory is freed if they go to the host, largest first."""
        sizes = {name: self.program.bytes_of([name]) for name in self.values}
        for name in sorted(sizes, key=lambda name: (-sizes[name], name)):
            value = self.values.get(name)
            is_ours = sizes[name] and name not in self.reading and name not in self._versions
            is_ours = is_ours and (name not in self.program.outside or name in self._owned)
            if is_ours and type(value) is Tensor and eager.is_sole_user(value):
                yield name, sizes[name]

    def offload(self, name: str, is_planned: bool) -> bool:
        """What no plan foresaw goes to pageable memory, which is given back afterwards."""
        if (
            is_planned
            and self.values[name].is_cuda
            and not self._pool.has_room(self.values[name].nbytes)
        ):
            return False
        copy = self.absent[name] = HostCopy(self.values[name], self._pool if is_planned else None)
        copy.finish_sending()
        del self.values[name]
        return True

    def prefetch(self) -> None:
        for name, value in self.absent.items():
            if isinstance(value, HostView):
                self.absent[name] = value.fetch()

    def keep_only_checkpoints(self) -> None:
        kept = self.program.checkpoints
        for name in kept.difference(self.values, self.absent):
            self.absent[name] = self.values[on_host(name)]
        self.values = {n: v for n, v in self.values.items() if n in kept} | self._helpers
        self.absent = {n: v for n, v in self.absent.items() if n in kept}

    def discard(self) -> None:
        self.values, self.absent, self._versions, self._given = {}, {}, {}, {}
        self.is_finished = True

    def retained(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its state for a second backward pass. The first may overwrite what it made itself."""
        values, absent = dict(self.values), dict(self.absent)
        self.keep_only_checkpoints()
        kept = {
            name: copy_of(value)
            if isinstance(value, Tensor) and name not in self.program.outside
            else value
            for name, value in self.values.items()
        }
        found = kept, self.absent
        self.values, self.absent = values, absent
        return found

    def start_backward(self, tangents: list[Any], is_retained: bool) -> None:
        if self.is_finished:
            raise RuntimeError("this graph's step has failed, so it has no backward pass")
        self.check_versions()
        if not is_retained:
            self._versions = {}
        self.values.update(zip(self.program.tangents, tangents, strict=True))
        tangents.clear()

    def backward_results(self, retained: tuple[dict[str, Any], dict[str, Any]] | None) -> list[Any]:
        results = list(self.values["results"])
        self.values, self.absent = retained or ({}, {})
        self.is_finished = retained is None
        return results


_have_run: set[int] = set()
