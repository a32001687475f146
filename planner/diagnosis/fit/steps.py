"""One step of a model on the fake GPU, as `Trainer` would run it."""

import inspect
from collections.abc import Callable
from itertools import count
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from planner.diagnosis.fit import bitsandbytes
from planner.diagnosis.fit.models import Model, types_of
from planner.diagnosis.fit.setups import Setup


def _tokens(config: Any, batch: int, length: int) -> Tensor:
    """Whole texts with no padding. Each ends as a text does, since some heads look for that."""
    special = [value for name, value in vars(config).items() if name.endswith("_token_id")]
    ordinary = next(token for token in count(3) if token not in special)
    tokens = torch.full((batch, length), ordinary, device="cuda")
    if isinstance(end := getattr(config, "eos_token_id", None), int) and config.is_encoder_decoder:
        tokens[:, -1] = end
    return tokens


def _batch(model: Any, task: str, setup: Setup) -> dict[str, Any]:
    config = model.config.get_text_config()
    labels = torch.zeros(setup.batch, dtype=torch.int64, device="cuda")
    inputs: dict[str, Any]
    if task == "image-classifier":
        shape = setup.batch, getattr(config, "num_channels", 3), setup.length, setup.length
        inputs = {"pixel_values": torch.zeros(shape, dtype=types_of(setup)[0], device="cuda")}
    else:
        inputs = {"input_ids": _tokens(config, setup.batch, setup.length)}
    if task == "seq2seq-lm":
        labels = _tokens(config, setup.batch, setup.target_length or setup.length)
    elif task.endswith("-lm"):
        labels = inputs["input_ids"]
    elif task == "token-classifier":
        labels = torch.zeros_like(inputs["input_ids"])
    elif config.num_labels == 1:
        labels = labels.to(types_of(setup)[0])
    if not setup.inference:
        return inputs | {"labels": labels}
    if task == "seq2seq-lm":
        inputs["decoder_input_ids"] = labels
    if "logits_to_keep" in inspect.signature(model.forward).parameters:
        inputs["logits_to_keep"] = 1
    return inputs


def _optimizer(trained: list[Any], model: nn.Module, name: str) -> torch.optim.Optimizer:
    makers: dict[str, Callable[[], torch.optim.Optimizer]] = {
        "adamw": lambda: torch.optim.AdamW(trained, fused=True),
        "adamw-foreach": lambda: torch.optim.AdamW(trained, foreach=True),
        "adamw-8bit": lambda: bitsandbytes.EightBitAdam(trained, model),
        "adam": lambda: torch.optim.Adam(trained, fused=True),
        "adafactor": lambda: transformers.Adafactor(  # type: ignore[no-untyped-call]
            trained, lr=1e-3, scale_parameter=False, relative_step=False
        ),
        "sgd": lambda: torch.optim.SGD(trained, momentum=0.9, fused=True),
    }
    return makers[name]()


def _local(tensor: Any) -> Any:
    """DTensor takes seconds to work out that an optimizer treats each shard by itself."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


class Step:
    """A run's first step. With accumulation, it is the last forward pass before the update."""

    def __init__(self, model: Model, setup: Setup) -> None:
        self._model, self._module, self._setup = model, model.module, setup
        module = model.module
        self._inputs = _batch(module, model.architecture.task, setup)
        with torch.no_grad():
            self._trained = {p: _local(p).detach() for p in module.parameters() if p.requires_grad}
        if not setup.inference:
            self._optimizer = _optimizer([*self._trained.values()], module, setup.optimizer)
        self._cache: Any = None
        if setup.checkpointing and not module.is_gradient_checkpointing:
            module.gradient_checkpointing_enable()
        elif module.is_gradient_checkpointing and not setup.checkpointing:
            module.gradient_checkpointing_disable()
            module.disable_input_require_grads()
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
            with torch.no_grad():
                self._cache = self._forward().get("past_key_values")
        else:
            self._forward().loss.backward()
            self._update()

    def _forward(self) -> Any:
        autocast = types_of(self._setup)[1]
        with torch.autocast("cuda", autocast, enabled=autocast is not None):
            return self._module(**self._inputs)

    def _make_gradients(self) -> None:
        if self._model.with_gradients is None:
            self._forward().loss.backward()
        for parameter in self._model.with_gradients or ():
            parameter.grad = torch.empty_like(parameter)

    def _update(self) -> None:
        self._model.with_gradients = [p for p in self._trained if p.grad is not None]
        with torch.no_grad():
            for parameter in self._model.with_gradients:
                self._trained[parameter].grad, parameter.grad = _local(parameter.grad), None
        self._optimizer.step()
        self._optimizer.zero_grad()
