"""The inputs for images and sound, in the form that each model takes them."""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from transformers.models.auto import feature_extraction_auto, image_processing_auto

from planner.core.errors import InputError
from planner.diagnosis.fit.configs import Architecture
from planner.diagnosis.fit.setups import Setup, cannot_model
from planner.recording.pytorch.operators import tensors_in

_EXTRACTORS = vars(feature_extraction_auto)["FEATURE_EXTRACTOR_MAPPING_NAMES"]
_USUAL_SIDE = 448  # for models that take any size
_SAMPLING_RATE = 16_000

Arrays = dict[str, Any]


class Media(NamedTuple):
    """Of one sample."""

    inputs: dict[str, Tensor]
    token: int = 0  # the placeholder that stands for their features in the text
    tokens: int = 0

    def for_batch(self, batch: int) -> dict[str, Tensor]:
        return {name: t.repeat(batch, *[1] * (t.dim() - 1)) for name, t in self.inputs.items()}


def _taken_by(method: Callable[..., Any], inputs: Arrays) -> Arrays:
    parameters = inspect.signature(method).parameters
    return {name: value for name, value in inputs.items() if name in parameters}


def _first(source: Any, *names: str) -> Any:
    return next(filter(None, (getattr(source, name, None) for name in names)), None)


def _whole(size: Any) -> int:
    return int(size if isinstance(size, int) else max(size))


def _patches(vision: Any, count: int, side: int, is_flat: bool) -> Arrays:
    """Qwen's form, which many have taken up: a row for each patch, and each image's grid."""
    patch, merged = _whole(vision.patch_size), _first(vision, "spatial_merge_size") or 1
    across = max(round(side / (patch * merged)), 1) * merged
    width = 3 * (_first(vision, "temporal_patch_size") or 1) * patch**2
    shape = [width] if is_flat else [3, patch, patch]
    return {
        "pixel_values": torch.zeros(count * across**2, *shape, device="cuda"),
        "image_grid_thw": np.array([[1, across, across]] * count),
    }


def _processed(architecture: Architecture, vision: Any, count: int, shape: Any) -> Arrays:
    """By the model's own processor, as it was saved or else with the config's sizes."""
    from PIL import Image

    config = architecture.config
    # Not on import: without torchvision, transformers 5.17 has only a placeholder for this module.
    names = vars(image_processing_auto)["IMAGE_PROCESSOR_MAPPING_NAMES"][config.model_type]
    kind = getattr(transformers, names.get("pil") or names["torchvision"])
    settings = {"image_grid_pinpoints": _first(config, "image_grid_pinpoints")}
    if own := _first(vision, "image_size"):
        own, usual = _whole(own), kind()
        for name in ("size", "crop_size", "max_image_size"):
            if isinstance(sides := getattr(usual, name, None) or {}, int):
                continue
            sides = [edge for edge, size in dict(sides).items() if size]
            tiles = 4 if name == "size" and _first(usual, "max_image_size") else 1
            settings[name] = dict.fromkeys(sides, own * tiles)
    if architecture.takes("image_sizes"):
        merged = _whole(vision.patch_size) * (_first(config, "spatial_merge_size") or 1)
        settings["patch_size"] = merged
    processor = kind(**{k: v for k, v in settings.items() if v} | architecture.preprocessor)
    return dict(processor([[Image.new("RGB", shape)] * count], return_tensors="np"))


def _squares(count: int, side: int) -> Arrays:
    return {"pixel_values": torch.zeros(count, 3, side, side, device="cuda")}


def _image_forms(architecture: Architecture, setup: Setup) -> Iterator[Callable[[], Arrays]]:
    vision = _first(architecture.config, "vision_config", "encoder") or architecture.config
    own = _first(vision, "image_size")
    side, count = setup.image_size or _USUAL_SIDE, setup.images
    if architecture.takes("image_grid_thw"):
        yield from (partial(_patches, vision, count, side, flat) for flat in (True, False))
    yield partial(_processed, architecture, vision, count, (side, side))
    # Gemma 4 pads a square, and this shape fills its patches.
    yield partial(_processed, architecture, vision, count, (side // 7 * 10, side // 7 * 7))
    yield partial(_squares, count, _whole(own or side))


def _sound(architecture: Architecture, seconds: float) -> Arrays:
    config = architecture.config
    audio = _first(config, "audio_config", "encoder_config") or config
    settings = {"sampling_rate": _SAMPLING_RATE}
    if bins := _first(audio, "num_mel_bins"):
        is_filter_bank = config.model_type in ("audio-spectrogram-transformer", "speech_to_text")
        settings["num_mel_bins" if is_filter_bank else "feature_size"] = bins
    kind = getattr(transformers, _EXTRACTORS[config.model_type])
    extractor = kind(**settings | architecture.preprocessor)
    wave = np.zeros(int(seconds * extractor.sampling_rate), np.float32)
    options = {"return_attention_mask": True} if architecture.reads_texts else {}
    rate = extractor.sampling_rate
    arrays = dict(extractor([wave], sampling_rate=rate, return_tensors="np", **options))
    if architecture.reads_texts and (mask := arrays.pop("attention_mask", None)) is not None:
        # That name is taken by the text's mask.
        arrays |= {"feature_attention_mask": mask, "input_features_mask": mask}
    return arrays


def _on_gpu(arrays: Arrays, dtype: torch.dtype) -> dict[str, Tensor]:
    tensors = {
        name: (value if torch.is_tensor(value) else torch.tensor(np.asarray(value))).to("cuda")
        for name, value in arrays.items()
    }
    return {name: t.to(dtype) if t.is_floating_point() else t for name, t in tensors.items()}


def _with_tokens(model: Any, sense: str, inputs: dict[str, Tensor]) -> Media:
    """The model's own encoder shows whether it takes these, and how many features they give."""
    config = model.config
    token = _first(config, f"{sense}_token_id", f"{sense}_token_index")
    owners = model.base_model, model
    encode = next(filter(None, (_first(each, f"get_{sense}_features") for each in owners)), None)
    if encode is None and token is not None and "feature_attention_mask" in inputs:
        encode = model.base_model.audio_tower.forward
    if encode is None or token is None:
        return Media(inputs, token or 0, int(token is not None))
    with torch.no_grad():
        result = encode(**_taken_by(encode, vars(config) | inputs), return_dict=True)
    features = result.get("pooler_output") if hasattr(result, "get") else result
    features = result.last_hidden_state if features is None else features
    return Media(inputs, token, sum(t.numel() // t.shape[-1] for t in tensors_in([features])))


def media_for(architecture: Architecture, model: Any, setup: Setup, dtype: torch.dtype) -> Media:
    if setup.images:
        sense, forms = "image", list(_image_forms(architecture, setup))
    elif setup.audio_seconds:
        sense, forms = "audio", [partial(_sound, architecture, setup.audio_seconds)]
    else:
        return Media({})
    for form in forms:
        try:
            inputs = _on_gpu(_taken_by(model.forward, form()), dtype)
            if inputs:
                return _with_tokens(model, sense, inputs)
        except (MemoryError, OSError):
            raise
        except Exception:  # its code refuses this form, and may do so in any way
            continue
    raise without_media(architecture, setup)


def without_media(architecture: Architecture, setup: Setup, cause: str = "") -> InputError:
    inputs, option = ("images", "--images 0") if setup.images else ("sound", "--audio-seconds 0")
    hint = f"{option} answers for texts alone" if architecture.reads_texts else ""
    return cannot_model(f"the {inputs} of {architecture.name}{cause and f' ({cause})'}", hint)
