"""Training steps of today's `transformers` models, in bfloat16 with fused optimizers.

Weights and data are random, so nothing is downloaded. Each has a full size and a tiny one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Batch = dict[str, Tensor]
Shape = tuple[int, int]


def next_tokens(config: Any, shape: Shape) -> Batch:
    ids = torch.randint(config.vocab_size, shape)
    return {"input_ids": ids, "labels": ids}


def sentences(config: Any, shape: Shape) -> Batch:
    return next_tokens(config, shape) | {"labels": torch.randint(config.num_labels, shape[:1])}


def summaries(config: Any, shape: Shape) -> Batch:
    targets = torch.randint(config.vocab_size, (shape[0], 128))
    return next_tokens(config, shape) | {"labels": targets}


def pictures(config: Any, shape: Shape) -> Batch:
    count, side = shape
    labels = torch.randint(config.num_labels, (count,))
    return {"pixel_values": torch.randn(count, 3, side, side), "labels": labels}


@dataclass(frozen=True)
class Size:
    shape: Shape  # the batch, and the length of a text or the side of a picture
    config: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    architecture: str
    batch: Callable[[Any, Shape], Batch]
    block: str  # the class that people put under checkpointing
    full: Size
    tiny: Size
    weights: torch.dtype = torch.float32  # float32 weights run under autocast
    lora_rank: int = 0
    convolutional: bool = False  # channels last, and SGD with momentum


def layers(count: int, width: int, inner: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": count, "hidden_size": width, "intermediate_size": inner}
    return sizes | {"num_attention_heads": heads} | more


def decoder(*sizes: int, groups: int, words: int) -> dict[str, Any]:
    return layers(*sizes, num_key_value_heads=groups, vocab_size=words, tie_word_embeddings=True)


def t5(count: int, width: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"num_layers": count, "d_model": width, "d_ff": 4 * width, "d_kv": width // heads}
    return sizes | {"num_heads": heads, "decoder_start_token_id": 0} | more


_NO_SPECIAL_TOKENS = {"bos_token_id": None, "eos_token_id": None}
_TINY_DECODER = Size((2, 256), decoder(4, 64, 256, 4, groups=2, words=2000))
_TINY_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 32, 64, 64], "depths": [2] * 4}

RECIPES = {
    "gpt2": Recipe(
        "GPT2LMHeadModel",
        next_tokens,
        "GPT2Block",
        Size((8, 1024), {}),
        Size((4, 128), layers(4, 64, 256, 4, vocab_size=1000, **_NO_SPECIAL_TOKENS)),
    ),
    "llama": Recipe(  # Llama 3.2 1B
        "LlamaForCausalLM",
        next_tokens,
        "LlamaDecoderLayer",
        Size((2, 2048), decoder(16, 2048, 8192, 32, groups=8, words=128256)),
        _TINY_DECODER,
        weights=torch.bfloat16,
    ),
    "qwen-lora": Recipe(  # Qwen2.5 0.5B
        "Qwen2ForCausalLM",
        next_tokens,
        "Qwen2DecoderLayer",
        Size((2, 2048), decoder(24, 896, 4864, 14, groups=2, words=151936)),
        _TINY_DECODER,
        weights=torch.bfloat16,
        lora_rank=16,
    ),
    "bert": Recipe(
        "BertForSequenceClassification",
        sentences,
        "BertLayer",
        Size((64, 512), {}),
        Size((8, 128), layers(4, 64, 256, 4)),
    ),
    "vit": Recipe(
        "ViTForImageClassification",
        pictures,
        "ViTLayer",
        Size((128, 224), {"num_labels": 1000}),
        Size((4, 224), layers(4, 64, 256, 4, num_labels=1000)),
    ),
    "resnet50": Recipe(
        "ResNetForImageClassification",
        pictures,
        "ResNetBottleNeckLayer",
        Size((256, 224), {"num_labels": 1000}),
        Size((8, 96), {"num_labels": 1000, **_TINY_RESNET}),
        convolutional=True,
    ),
    "t5": Recipe(  # T5-base
        "T5ForConditionalGeneration",
        summaries,
        "T5Block",
        Size((16, 512), t5(12, 768, 12)),
        Size((4, 128), t5(2, 64, 4, vocab_size=1000)),
    ),
}


def _add_lora(model: nn.Module, rank: int) -> None:
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=rank, target_modules="all-linear")
    get_peft_model(model, config, autocast_adapter_dtype=False)  # it changes the model in place


class Training:
    """`forward` is what a step calls. Replace it to compile or wrap the model."""

    def __init__(self, name: str, device: str, tiny: bool = False) -> None:
        self.recipe, self.device = RECIPES[name], device
        recipe, size = self.recipe, self.recipe.tiny if tiny else self.recipe.full
        architecture = getattr(transformers, recipe.architecture)
        config = architecture.config_class(use_cache=False, **size.config)
        torch.manual_seed(0)
        with torch.device(device):
            self.model = architecture._from_config(config, dtype=recipe.weights).train()
            self.batch = recipe.batch(config, size.shape)
            if recipe.lora_rank:
                _add_lora(self.model, recipe.lora_rank)
        optimizer = partial(torch.optim.AdamW, lr=1e-5)
        if recipe.convolutional:
            optimizer = partial(torch.optim.SGD, lr=1e-3, momentum=0.9)
            self.model.to(memory_format=torch.channels_last)
            pixels = self.batch["pixel_values"]
            self.batch["pixel_values"] = pixels.contiguous(memory_format=torch.channels_last)
        self.optimizer = optimizer(
            [p for p in self.model.parameters() if p.requires_grad], fused=True
        )
        self.forward: Callable[..., Any] = self.model

    def checkpoint_blocks(self) -> None:
        for module in self.model.modules():
            if type(module).__name__ == self.recipe.block:
                module.forward = partial(checkpoint, module.forward, use_reentrant=False)

    def loss(self) -> Tensor:
        is_mixed = self.recipe.weights == torch.float32
        with torch.autocast(self.device, torch.bfloat16, enabled=is_mixed):
            return self.forward(**self.batch).loss

    def step(self) -> Tensor:
        loss = self.loss()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()
