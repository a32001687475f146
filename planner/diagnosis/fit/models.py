"""Building a model on the fake GPU, with adapters, in 4 bits or in shards."""

import copy
from typing import Any

import torch
import transformers
from torch import nn

from planner.core.errors import import_extra
from planner.diagnosis.fit import bitsandbytes
from planner.diagnosis.fit.configs import Architecture
from planner.diagnosis.fit.setups import PRECISIONS, Setup


def types_of(setup: Setup) -> tuple[torch.dtype, torch.dtype | None]:
    """That of the weights, and that of autocast."""
    weights, autocast = PRECISIONS[setup.precision]
    return getattr(torch, weights), getattr(torch, autocast) if autocast else None


def lora_options(task: str, rank: int) -> dict[str, Any]:
    """For peft's `LoraConfig`. A classifier's new head is trained whole."""
    options = {"r": rank, "target_modules": "all-linear"}
    if task.endswith("classifier"):
        heads = ["classifier", "score"]
        options |= {"exclude_modules": heads, "modules_to_save": heads}
    return options


def _blocks(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, which is how models hold their layers."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [block for child in model.children() for block in _blocks(child)]


def _shard(model: nn.Module, setup: Setup) -> None:
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    torch.distributed.init_process_group(rank=0, world_size=setup.ranks)
    mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (setup.ranks,))
    weights, autocast = types_of(setup)
    policy = MixedPrecisionPolicy(autocast, weights if autocast else None)
    for module in [*_blocks(model), model]:
        fully_shard(module, mesh=mesh, mp_policy=policy)


def _build(architecture: Architecture, setup: Setup) -> Any:
    config = copy.deepcopy(architecture.config)
    text = config.get_text_config()
    if getattr(text, "pad_token_id", 0) is None:
        text.pad_token_id = 0
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    text.use_cache = setup.inference
    model = getattr(transformers, architecture.name)._from_config(config, dtype=types_of(setup)[0])
    return model.train(not setup.inference).requires_grad_(not setup.inference)


class Model:
    """Building is slow, so it is changed in place where one setup only adds to the last."""

    def __init__(self, architecture: Architecture) -> None:
        self.architecture = architecture
        self.module: Any = None
        self.with_gradients: list[nn.Parameter] | None = None  # known after a backward pass
        self._form: tuple[int | None, bool, int] = None, False, 1

    def prepare(self, setup: Setup) -> None:
        (lora, four_bit, ranks), wanted = self._form, (setup.lora, setup.four_bit, setup.ranks)
        if self.module is not None and self._form == wanted:
            return
        is_spent = ranks > 1 or four_bit or lora not in (None, setup.lora)
        with torch.device("cuda"):
            if self.module is None or is_spent:
                self.module, lora = _build(self.architecture, setup), None
            self._form, self.with_gradients = wanted, None
            if setup.lora and not lora:
                peft = import_extra("peft", "fit")
                config = peft.LoraConfig(**lora_options(self.architecture.task, setup.lora))
                widened = setup.float32_adapters
                peft.get_peft_model(self.module, config, autocast_adapter_dtype=widened)
            if setup.four_bit:
                weights, autocast = types_of(setup)
                bitsandbytes.quantize(self.module, autocast or weights)
        if setup.ranks > 1:
            _shard(self.module, setup)
