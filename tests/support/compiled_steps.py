"""Training steps under `torch.compile`, its rivals and `planner.compile`, measured alike."""

import gc
import os
import statistics
import time
from functools import partial
from typing import NamedTuple

import torch
import torch._functorch.config
from torch import nn
from torch.nn import functional
from torch.profiler import profile

import planner
from planner.core import aten
from tests.support.compiling import Stack, held_bytes, rows
from tests.support.torch_memory import peak
from traces import workloads


class Result(NamedTuple):
    loss: torch.Tensor


class Regression(Stack):
    def forward(self, x):
        return Result(super().forward(x))


class ConvolutionBlock(nn.Sequential):
    def __init__(self, inputs):
        super().__init__(nn.Conv2d(inputs, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(map(ConvolutionBlock, (3, 16, 16)))
        self.up = nn.ModuleList(map(ConvolutionBlock, (32, 32, 32)))

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(x))
        for block in self.up:
            x = block(torch.cat([x, skips.pop()], 1))
        return Result(x.square().mean())


class MixerBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.tokens = nn.LayerNorm(64), nn.Linear(128, 128)
        self.up, self.down = nn.Linear(64, 256), nn.Linear(256, 64)

    def forward(self, x):
        x = x + self.tokens(self.norm(x).mT).mT
        return x + self.down(functional.gelu(self.up(self.norm(x))))


class Mixer(nn.Sequential):
    def forward(self, x):
        return Result(super().forward(x).square().mean())


# Three more, in plain PyTorch and float32: the model, its input, and the class of its blocks.
OTHERS = {
    "mlp": lambda: (Regression(depth=6), rows(2048), "Block"),
    "unet": lambda: (UNet(), torch.randn(8, 3, 32, 32), "ConvolutionBlock"),
    "mixer": lambda: (
        Mixer(*(MixerBlock() for _ in range(4))),
        torch.randn(8, 128, 64),
        "MixerBlock",
    ),
}


class Other(workloads.Training):
    def __init__(self, name):
        torch.manual_seed(0)
        self.model, x, block = OTHERS[name]()
        self.recipe = workloads.Recipe(name, None, block, None, None, weights=None)
        self.device, self.batch = "cpu", {"x": x}
        self.optimizer = torch.optim.SGD(self.model.parameters(), 1e-3)


class Measured(NamedTuple):
    peak: int  # of the forward and backward pass, with all that is held before
    seconds: float  # of a whole step; on a CPU, its processor time
    flops: int
    compile_seconds: float  # processor time, the C++ compiler's included
    is_split: bool


def _flops(event):
    name, shapes = event.name.removeprefix("aten::"), event.input_shapes
    if name in aten.MATRIX_PRODUCTS:
        return event.flops
    if name == "convolution":
        operands = (torch.empty(shape, device="meta") for shape in shapes[:2])
        result = torch.convolution(*operands, None, *event.concrete_inputs[3:])
        return aten.flops(name, shapes, [result.shape], False)
    return aten.flops(name, shapes, [()], False)


def _processor_seconds():
    return sum(os.times()[:4])


class Comparison:
    """Each figure comes from a new model, and from the third step or later."""

    def __init__(self, name, device, tiny, backend="inductor"):
        self._device, self._backend = device, backend
        self._make = partial(workloads.Training, name, device, tiny)
        if name in OTHERS:
            self._make = partial(Other, name)
        self._planned = None

    def plain(self, checkpointing=False, activation_budget=1.0):
        self._planned = None
        torch.compiler.reset()
        training = self._make()
        if checkpointing:
            training.checkpoint_blocks()
        training.forward = torch.compile(training.model, backend=self._backend)
        with torch._functorch.config.patch(activation_memory_budget=activation_budget):
            return self._measure(training)

    def planned(self, budget):
        """None if no plan was found. Budgets in a row share the model and its kernels."""
        training = self._planned = self._planned or self._make()
        optimizer = training.optimizer if self._device == "cuda" else None
        training.forward = planner.compile(
            training.model, budget, optimizer=optimizer, backend=self._backend
        )
        try:
            return self._measure(training)
        except planner.BudgetError as error:
            self.least_bytes = error.least_bytes
            return None

    def _measure(self, training):
        def both_passes():
            training.loss().backward()
            training.optimizer.zero_grad()

        gc.collect()
        began = _processor_seconds()
        both_passes()
        compile_seconds = _processor_seconds() - began
        training.step()
        if self._device == "cuda":
            training.step()
            torch.cuda.reset_peak_memory_stats()
            both_passes()
            highest = torch.cuda.max_memory_allocated()
        else:
            highest = held_bytes(training.model, *training.batch.values()) + peak(both_passes)
        with profile(record_shapes=True, with_flops=True) as profiler:
            both_passes()
        flops = sum(map(_flops, profiler.events()))
        seconds = statistics.median(self._time(training) for _ in range(9))
        is_split = getattr(training.forward, "is_split", False)
        return Measured(highest, seconds, flops, compile_seconds, is_split)

    def _time(self, training):
        wait = torch.cuda.synchronize if self._device == "cuda" else int
        clock = time.perf_counter if self._device == "cuda" else time.process_time
        wait()
        began = clock()
        training.step()
        wait()
        return clock() - began
