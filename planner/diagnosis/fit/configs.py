"""Reading a model's config.json, and finding its class in `transformers` itself."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import transformers
from transformers.models.auto import modeling_auto as classes
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from planner.core.errors import InputError, quote
from planner.diagnosis.fit.setups import known_word
from planner.formats.files import InputFile, naming_file

# In the order in which they are tried, since a class may serve two.
TASKS: dict[str, Any] = {
    "seq2seq-lm": classes.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked-lm": classes.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal-lm": classes.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-classifier": classes.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "text-classifier": classes.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "token-classifier": classes.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
_USUAL_LENGTH = 2048
_USUAL_IMAGE_SIDE = 224


@dataclass(frozen=True)
class Architecture:
    name: str  # of the class
    task: str
    config: Any

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    def usual_length(self) -> int:
        if self.task != "image-classifier":
            # A power of two, since RoBERTa's 514 positions serve 512 tokens.
            return min(1 << (self._positions or 512).bit_length() - 1, _USUAL_LENGTH)
        side = getattr(self.config, "image_size", None) or _USUAL_IMAGE_SIDE
        return int(side if isinstance(side, int) else max(side))

    def check_length(self, length: int) -> None:
        is_rotary = getattr(self.text_config, "rope_parameters", None)
        if self.task != "image-classifier" and not is_rotary and 0 < self._positions < length:
            raise InputError(f"{self.name} has {self._positions} positions, fewer than {length}")

    @property
    def _positions(self) -> int:
        return int(getattr(self.text_config, "max_position_embeddings", None) or 0)


def _locate(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    path = Path(model).expanduser()
    if path.is_dir():
        return path / "config.json"
    if path.exists() or path.suffix == ".json" or model.startswith((".", "/", "~")):
        return path
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{quote(model)} is no file or folder, and the Hugging Face hub gave no config for it "
            f"({cause}). A gated model needs `hf auth login`; a path to its config.json also works"
        ) from None


def _for_sizing(fields: dict[str, Any]) -> dict[str, Any]:
    """Without what would pick a type, drop layers at random, or fetch a kernel from a hub."""
    return {
        name: _for_sizing(value) if isinstance(value, dict) else value
        for name, value in (fields | {k: 0.0 for k in fields if k.endswith("layerdrop")}).items()
        if name not in ("dtype", "torch_dtype") and "_implementation" not in name
    }


def _classes_of(task: str, model_type: str) -> list[str]:
    names = TASKS[task].get(model_type, ())
    return [names] if isinstance(names, str) else list(names)


def _choose_head(fields: dict[str, Any], model_type: str, task: str | None) -> tuple[str, str]:
    heads = [(name, kind) for kind in TASKS for name in _classes_of(kind, model_type)]
    named = fields.get("architectures") or []
    chosen = [(n, kind) for n, kind in heads if (kind == task if task else not named or n in named)]
    if chosen:
        return min(chosen, key=lambda head: head[0] not in named)
    wanted = (
        f"the task {task} for {quote(model_type)}"
        if task
        else quote(named[0] if named else model_type)
    )
    offered = ", ".join(dict.fromkeys(kind for _, kind in heads))
    hint = f"choose a head with --task: {offered}" if offered else f"it covers {', '.join(TASKS)}"
    raise InputError(f"fit cannot model {wanted}; {hint}")


def _as_float(fields: dict[str, Any]) -> Any:
    """transformers 4 saves an infinite limit as `Infinity`, and version 5 as an object."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _parse(data: bytes, task: str | None) -> Architecture:
    try:
        fields = msgspec.convert(json.loads(data, object_hook=_as_float), dict[str, Any])
        msgspec.convert(fields.get("architectures"), list[str] | None)
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not a model's config: {error}") from None
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        hint = "; for an adapter, give its base model and --lora" if "peft_type" in fields else ""
        raise InputError(f"it is not a model's config: it has no model_type{hint}")
    if model_type not in CONFIG_MAPPING:
        model_type = fields["model_type"] = model_type.strip().lower()
    if model_type not in CONFIG_MAPPING or model_type.startswith("timm"):
        raise InputError(
            f"fit cannot model {quote(model_type)}: transformers {transformers.__version__} has no "
            "code for it, and fit runs none from a model's repository"
        )
    if quantized := fields.get("quantization_config"):
        method = quantized.get("quant_method") if isinstance(quantized, dict) else quantized
        raise InputError(
            f"fit cannot model weights quantized with {quote(method)}; "
            "for bitsandbytes' 4 bits, give the unquantized model and --4bit"
        )
    name, task = _choose_head(fields, model_type, task)
    try:
        return Architecture(name, task, CONFIG_MAPPING[model_type].from_dict(_for_sizing(fields)))
    except Exception as error:
        raise InputError(f"transformers refuses it: {' '.join(str(error).split())}") from None


def read_architecture(model: str, task: str | None) -> Architecture:
    """`model` is a config.json, a folder that holds one, or a name on the hub."""
    task = task and known_word("task", task, tuple(TASKS))
    path = _locate(model)
    with naming_file(path if Path(model).is_dir() else model):
        return _parse(InputFile(path).utf8(), task)
