"""Building a model on the fake GPU as `from_pretrained` loads it, with adapters or in shards."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from planner.core.cards import Card
from planner.core.errors import InputError, import_extra, quote, suggest
from planner.diagnosis.fit import packed_layers
from planner.diagnosis.fit.configs import Architecture
from planner.diagnosis.fit.media import Media, media_for
from planner.diagnosis.fit.quantization import FOUR_BIT, Quantization
from planner.diagnosis.fit.setups import PRECISIONS, Setup, cannot_model

_MOST_MODULES = 20_000


def lora_options(task: str, setup: Setup) -> dict[str, Any]:
    """For peft's `LoraConfig`. A classifier's new head is trained whole."""
    targets = list(setup.lora_targets) if setup.lora_targets else "all-linear"
    options: dict[str, Any] = {"r": setup.lora, "target_modules": targets}
    if setup.lora_dropout:
        options["lora_dropout"] = setup.lora_dropout
    if task.endswith("classifier") or task == "question-answering":
        heads = ["classifier", "score", "qa_outputs"]
        options |= {"exclude_modules": heads, "modules_to_save": heads}
    return options


def blocks_of(model: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of modules, which is how models hold their layers."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [block for child in model.children() for block in blocks_of(child)]


@contextmanager
def _of_bounded_size(name: str) -> Iterator[None]:
    made = count()

    def check(*_: Any) -> None:
        if next(made) > _MOST_MODULES:
            raise cannot_model(f"{name}: this config gives it over {_MOST_MODULES:,} modules")

    with register_module_module_registration_hook(check):
        yield


def _build(architecture: Architecture, dtype: torch.dtype, inference: bool) -> Any:
    config = copy.deepcopy(architecture.config)
    text = config.get_text_config()
    for each in (config, text):
        if getattr(each, "pad_token_id", None) is None:
            each.pad_token_id = 0
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    text.use_cache = inference
    with _of_bounded_size(architecture.name):
        model = architecture.kind._from_config(config, dtype=dtype).to("cuda")

    head = model.get_output_embeddings()
    if architecture.has_own_head and isinstance(head, nn.Linear):
        head.weight = nn.Parameter(torch.empty_like(head.weight))
    for pattern in model._get_dtype_plan(dtype):
        for name, weight in model.named_parameters():
            if re.search(pattern.replace("*", ".*"), name):
                weight.data = weight.data.float()
    return model.train(not inference).requires_grad_(not inference)


def _check_targets(model: nn.Module, targets: tuple[str, ...]) -> None:
    """peft passes over a name that matches nothing, and the answer would be for other adapters."""
    names = [f".{name}" for name, _ in model.named_modules()]
    has_experts = any(packed_layers.stacked_experts(model))
    for target in targets:
        is_an_experts = has_experts and re.fullmatch(r"(gate|up|down|gate_up)_proj|w[123]", target)
        if not (is_an_experts or any(name.endswith(f".{target}") for name in names)):
            layers = (n for n, m in model.named_modules() if isinstance(m, nn.Linear))
            known = dict.fromkeys(name.rpartition(".")[2] for name in layers)
            raise InputError(
                f"--lora-targets: no layer is named {quote(target)}; {suggest(target, known)}"
            )


class Model:
    """Building is slow, so it is changed in place where one setup only adds to the last."""

    def __init__(self, architecture: Architecture, card: Card) -> None:
        self.architecture, self._card = architecture, card
        self.module: Any = None
        self.media = Media({})
        self.with_gradients: list[nn.Parameter] | None = None  # known after a backward pass
        self._form: tuple[Any, ...] = ()

    def quantization(self, setup: Setup) -> Quantization | None:
        shipped = self.architecture.quantization
        if shipped and not shipped.why_unpacked(setup, self._card):
            return shipped
        return FOUR_BIT if setup.four_bit else None

    def is_widened(self, setup: Setup) -> bool:
        """peft's `prepare_model_for_kbit_training` turns all that is not packed into float32."""
        quantization = self.quantization(setup)
        is_prepared = setup.prepared_by == "peft" and not setup.inference
        return bool(quantization and quantization.method == "bitsandbytes" and is_prepared)

    def types(self, setup: Setup) -> tuple[torch.dtype, torch.dtype | None]:
        """That of the weights, and that of autocast."""
        weights, autocast = PRECISIONS[setup.precision]
        if self.is_widened(setup) and weights != "float32":
            weights, autocast = "float32", weights
        return getattr(torch, weights), getattr(torch, autocast) if autocast else None

    def prepare(self, setup: Setup) -> None:
        weights, autocast = self.types(setup)
        quantization = self.quantization(setup)
        # The stages that this setup needs, in the order in which they are applied.
        form = (weights, setup.lora, quantization, setup.ranks if setup.ranks > 1 else None)
        if form == self._form:
            return
        done = max((at + 1 for at, stage in enumerate(self._form) if stage), default=0)
        done = done if self._form[:done] == form[:done] else 0
        self._form, self.with_gradients = (), None
        with torch.device("cuda"):
            if done < 1:
                self.module = _build(self.architecture, weights, setup.inference)
            if done < 2 and setup.lora:
                self._add_adapters(setup)
            if done < 3 and quantization:
                self._pack(quantization, autocast or weights)
        if done < 1:
            with torch.autocast("cuda", autocast, enabled=autocast is not None):
                self.media = media_for(self.architecture, self.module, setup, weights)
        if setup.ranks > 1:
            self._shard(setup)
        self._form = form

    def _add_adapters(self, setup: Setup) -> None:
        peft = import_extra("peft", "fit")
        _check_targets(self.module, setup.lora_targets or ())
        config = peft.LoraConfig(**lora_options(self.architecture.task, setup))
        peft.get_peft_model(self.module, config, autocast_adapter_dtype=setup.float32_adapters)

    def _pack(self, quantization: Quantization, dtype: torch.dtype) -> None:
        in_float32 = self.module._get_dtype_plan(torch.float16)
        packed_layers.pack(self.module, quantization, dtype, in_float32)
        for adapted in self.module.modules() if self.module.dtype != dtype else ():
            # Under autocast, peft's adapters for packed layers make no copy of their input.
            if hasattr(adapted, "cast_input_dtype_enabled"):
                adapted.cast_input_dtype_enabled = False

    def _shard(self, setup: Setup) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        torch.distributed.init_process_group(rank=0, world_size=setup.ranks)
        mesh = torch.distributed.device_mesh.init_device_mesh("cuda", (setup.ranks,))
        weights, autocast = self.types(setup)
        policy = MixedPrecisionPolicy(autocast, weights if autocast else None)
        for module in [*blocks_of(self.module), self.module]:
            fully_shard(module, mesh=mesh, mp_policy=policy)
