"""The inputs and labels of one forward pass. Texts are whole, with no padding."""

from itertools import count
from typing import Any

import torch
from torch import Tensor

from planner.diagnosis.fit.models import Model
from planner.diagnosis.fit.setups import Setup

_CTC_LABELS_A_SECOND = 15  # letters of ordinary speech


def shortest_text(model: Model, setup: Setup) -> int:
    """The placeholders of its images or sound, a token before each run of them, and one after."""
    return model.media.tokens + max(setup.images, 1) + 1 if model.media.tokens else 1


def _tokens(model: Model, batch: int, length: int) -> Tensor:
    """Each ends as a text does, since some heads look for that."""
    config = model.module.config
    fields = vars(config) | vars(config.get_text_config())
    special = [value for name, value in fields.items() if "token" in name]
    ordinary = next(token for token in count(3) if token not in special)
    tokens = torch.full((batch, length), ordinary, device="cuda")
    if isinstance(end := getattr(config, "eos_token_id", None), int) and config.is_encoder_decoder:
        tokens[:, -1] = end
    return tokens


def _texts(model: Model, setup: Setup) -> dict[str, Any]:
    architecture, media = model.architecture, model.media
    tokens = _tokens(model, setup.batch, setup.length)
    inputs = {"input_ids": tokens}
    if media.tokens:
        # Each image's placeholders make one run, and an ordinary token parts it from the next.
        runs = setup.images if setup.images and not media.tokens % setup.images else 1
        each = media.tokens // runs
        is_media = torch.zeros_like(tokens)
        for start in range(1, runs * (each + 1), each + 1):
            is_media[:, start : start + each] = 1
        tokens.masked_fill_(is_media.bool(), media.token)
        if "feature_attention_mask" in media.inputs:
            inputs["attention_mask"] = torch.ones_like(tokens)
        for name in ("mm_token_type_ids", "token_type_ids"):
            if setup.images and architecture.takes(name):
                inputs[name] = is_media
    return inputs


def _labels(model: Model, setup: Setup, inputs: dict[str, Any]) -> dict[str, Any]:
    architecture, task = model.architecture, model.architecture.task
    one_each = torch.zeros(setup.batch, dtype=torch.int64, device="cuda")
    if task == "question-answering":
        return {"start_positions": one_each, "end_positions": one_each}
    if task == "speech-ctc":
        length = max(int((setup.audio_seconds or 0) * _CTC_LABELS_A_SECOND), 1)
        return {"labels": _tokens(model, setup.batch, length)}
    if architecture.is_decoder_only or task == "masked-lm":
        return {"labels": inputs["input_ids"]}
    if architecture.is_generative:
        return {"labels": _tokens(model, setup.batch, setup.target_length or setup.length)}
    if task == "token-classifier":
        return {"labels": torch.zeros_like(inputs["input_ids"])}
    is_regression = model.module.config.num_labels == 1
    return {"labels": one_each.to(model.types(setup)[0]) if is_regression else one_each}


def batch_for(model: Model, setup: Setup) -> dict[str, Any]:
    architecture = model.architecture
    inputs: dict[str, Any] = model.media.for_batch(setup.batch)
    if architecture.task == "image-classifier":
        channels = getattr(architecture.config, "num_channels", 3)
        shape = setup.batch, channels, setup.length, setup.length
        inputs["pixel_values"] = torch.zeros(shape, dtype=model.types(setup)[0], device="cuda")
    elif architecture.reads_texts:
        inputs |= _texts(model, setup)
    labels = _labels(model, setup, inputs)
    if not setup.inference:
        return inputs | labels
    if architecture.is_generative and not architecture.is_decoder_only:
        inputs["decoder_input_ids"] = labels["labels"]
    if architecture.takes("logits_to_keep"):
        inputs["logits_to_keep"] = 1
    return inputs
