"""Convolutions on a few samples at a time, where their workspace is what no plan can get under."""

from dataclasses import replace
from textwrap import indent
from typing import Any

import torch

from planner.execution.pytorch.compile import workspaces
from planner.execution.pytorch.compile.program import Program, Step
from planner.pytorch_internals.dispatch import DispatchMode

_PARTS = 8
_FORWARD, _BACKWARD = (
    torch.ops.aten.convolution.default,
    torch.ops.aten.convolution_backward.default,
)


def is_convolution(probe: workspaces.Probe) -> bool:
    return probe.function in (_FORWARD, _BACKWARD)


class _InParts:
    namespace = "aten"

    def __init__(self, function: Any) -> None:
        self._function = function

    def __str__(self) -> str:
        return f"{self._function} in parts"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The first result has a row for each sample. The others, of the weights, are sums."""
        by_sample = 1 if self._function is _FORWARD else 2
        samples, parts = len(args[0]), min(_PARTS, len(args[0]))
        totals: list[Any] = []
        for part in range(parts):
            rows = slice(samples * part // parts, samples * (part + 1) // parts)
            results = self._function(
                *(t[rows] for t in args[:by_sample]), *args[by_sample:], **kwargs
            )
            first, *summed = [results] if by_sample == 1 else results
            if not totals:
                totals = [_for_all(first, samples), *map(_as_sum, summed)]
            else:
                for total, result in zip(totals[1:], summed, strict=True):
                    if total is not None:
                        total.add_(result)
            if first is not None:
                totals[0][rows] = first
            del results, first, summed
        typed = tuple(total if total is None else total.to(args[0].dtype) for total in totals)
        return typed[0] if by_sample == 1 else typed


def _for_all(part: torch.Tensor | None, samples: int) -> torch.Tensor | None:
    if part is None:
        return None
    strides = part[0].numel(), *part.stride()[1:]
    return part.new_empty_strided((samples, *part.shape[1:]), strides)


def _as_sum(part: torch.Tensor | None) -> torch.Tensor | None:
    return None if part is None else part.to(torch.promote_types(part.dtype, torch.float32))


class _Mode(DispatchMode):  # type: ignore[no-untyped-call]
    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        run = _InParts(function) if function in (_FORWARD, _BACKWARD) else function
        return run(*args, **(kwargs or {}))


def _is_wasteful(program: Program, step: Step) -> bool:
    return step.convolution is not None and step.workspace > program.bytes_of(step.makes)


def has_wasteful(program: Program) -> bool:
    return any(_is_wasteful(program, step) for step in program.forward + program.backward)


def in_parts(program: Program, device: torch.device) -> Program:
    """Each convolution whose workspace is larger than its results, and is halved so, is split."""

    def rewritten(step: Step) -> Step:
        if not _is_wasteful(program, step):
            return step
        whole = step.convolution
        parted = workspaces.Probe(
            _InParts(whole.function), whole.arguments, f"{whole.key} in parts"
        )
        [workspace] = workspaces.measure([parted], device)
        if 2 * workspace > step.workspace:
            return step
        code = f"with convolution_in_parts():\n{indent(step.code, ' ')}"
        again = step.again and rewritten(step.again)
        return replace(step, name=f"split {step.name}", code=code, workspace=workspace, again=again)

    return replace(
        program,
        namespace=program.namespace | {"convolution_in_parts": _Mode},
        forward=list(map(rewritten, program.forward)),
        backward=list(map(rewritten, program.backward)),
    )
