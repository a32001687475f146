"""One step of a model on the fake GPU, as `Trainer` would run it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from planner.diagnosis.fit.batches import batch_for
from planner.diagnosis.fit.chunked_loss import chunked_loss
from planner.diagnosis.fit.eight_bit_adam import EightBitAdam
from planner.diagnosis.fit.models import Model, blocks_of
from planner.diagnosis.fit.setups import Setup


def _optimizer(trained: list[Any], model: nn.Module, name: str) -> torch.optim.Optimizer:
    makers: dict[str, Callable[[], torch.optim.Optimizer]] = {
        "adamw": lambda: torch.optim.AdamW(trained, fused=True),
        "adamw-foreach": lambda: torch.optim.AdamW(trained, foreach=True),
        "adamw-8bit": lambda: EightBitAdam(trained, model),
        "adam": lambda: torch.optim.Adam(trained, fused=True),
        "adafactor": lambda: transformers.Adafactor(  # type: ignore[no-untyped-call]
            trained, lr=1e-3, scale_parameter=False, relative_step=False
        ),
        "sgd": lambda: torch.optim.SGD(trained, momentum=0.9, fused=True),
    }
    return makers[name]()


def _offloaded(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)


def _innermost_blocks(block: nn.Module) -> list[nn.Module]:
    """A convolutional network lists stages, and each of those lists its blocks."""
    for inner in block.children():
        members = list(inner.children()) if isinstance(inner, nn.ModuleList | nn.Sequential) else []
        if len(set(map(type, members))) == 1 and any(members[0].children()):
            return members
    return [block]


def _checkpoint_blocks(model: nn.Module, is_on: bool) -> None:
    """For the remedy with `planner.compile`, which needs no support from the model."""
    for block in (inner for stage in blocks_of(model) for inner in _innermost_blocks(stage)):
        vars(block).pop("forward", None)
        if is_on:
            vars(block)["forward"] = partial(_offloaded, block.forward)


def _local(tensor: Any) -> Any:
    """DTensor takes seconds to work out that an optimizer treats each shard by itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Step:
    """A run's first step. With accumulation, it is the last forward pass before the update."""

    def __init__(self, model: Model, setup: Setup) -> None:
        self._model, self._module, self._setup = model, model.module, setup
        module = model.module
        self._inputs = batch_for(model, setup)
        with torch.no_grad():
            self._trained = {p: _local(p).detach() for p in module.parameters() if p.requires_grad}
        if not setup.inference:
            self._optimizer = _optimizer([*self._trained.values()], module, setup.optimizer)
        self._cache: Any = None
        if module.is_activation_checkpointing:
            module.activation_checkpointing_disable()
            module.disable_input_require_grads()
        if not module.supports_gradient_checkpointing:
            _checkpoint_blocks(module, setup.checkpointing)
        elif setup.checkpointing:
            module.activation_checkpointing_enable(offload=setup.offload)
        if setup.accumulate > 1:
            self._make_gradients()

    def skip_to_second_step(self) -> None:
        if not self._setup.inference:
            self._make_gradients()
            self._update()
        if self._setup.accumulate > 1:
            self._make_gradients()

    def resident(self) -> list[Tensor]:
        tensors = [value for value in self._inputs.values() if torch.is_tensor(value)]
        return [*self._module.parameters(), *self._module.buffers(), *tensors]

    def run(self) -> None:
        if self._setup.inference:
            with torch.no_grad(), self.autocast():
                outputs = self._module(**self._inputs)
            self._cache = outputs.get("past_key_values", outputs.get("cache_params"))
        else:
            self._loss().backward()
            self._update()

    def autocast(self) -> torch.autocast:
        dtype = self._model.types(self._setup)[1]
        return torch.autocast("cuda", dtype, enabled=dtype is not None)

    def _loss(self) -> Any:
        with self.autocast():
            if self._setup.chunked_loss:
                return chunked_loss(self._module, self._inputs)
            return self._module(**self._inputs).loss

    def _make_gradients(self) -> None:
        if self._model.with_gradients is None:
            self._loss().backward()
        for parameter in self._model.with_gradients or ():
            parameter.grad = torch.empty_like(parameter)

    def _update(self) -> None:
        self._model.with_gradients = [p for p in self._trained if p.grad is not None]
        with torch.no_grad():
            for parameter in self._model.with_gradients:
                self._trained[parameter].grad, parameter.grad = _local(parameter.grad), None
        self._optimizer.step()
        self._optimizer.zero_grad()
