"""Reading a model's config.json, and finding its class in `transformers` itself."""

import inspect
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import transformers
from transformers.models.auto import modeling_auto as classes
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from planner.core.errors import InputError, quote
from planner.diagnosis.fit.quantization import Quantization, read_quantization
from planner.diagnosis.fit.setups import MOST_LENGTH, cannot_model, known_word
from planner.formats.files import InputFile, naming_file

# In the order in which they are tried, since a class may serve two.
TASKS: dict[str, Any] = {
    "speech-seq2seq": classes.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
    "vision-language": classes.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "multimodal-lm": classes.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES,
    "seq2seq-lm": classes.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "masked-lm": classes.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "causal-lm": classes.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "image-classifier": classes.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES,
    "text-classifier": classes.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "token-classifier": classes.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    "question-answering": classes.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    "speech-ctc": classes.MODEL_FOR_CTC_MAPPING_NAMES,
    "audio-classifier": classes.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES,
}
_GENERATIVE = ("speech-seq2seq", "vision-language", "multimodal-lm", "seq2seq-lm", "causal-lm")
_USUAL_LENGTH = 2048
_USUAL_IMAGE_SIDE = 224
# Fields for which `transformers` does something that many times over, and the most of each.
_COUNTS = {
    re.compile(r"(n|num)_\w*(layers?|blocks)|(en|de)coder_layers|(\w+_)?depths?"): 1000,
    re.compile("num_labels"): 1_000_000,
}


@dataclass(frozen=True)
class Architecture:
    name: str  # of the class
    task: str
    config: Any
    quantization: Quantization | None = None
    has_own_head: bool = False  # the config says so, whatever `transformers` makes of it
    preprocessor: dict[str, Any] = field(default_factory=dict)  # as saved beside the config
    notes: tuple[str, ...] = ()

    @property
    def kind(self) -> Any:
        return getattr(transformers, self.name)

    @property
    def text_config(self) -> Any:
        return self.config.get_text_config()

    def takes(self, *names: str) -> bool:
        return not inspect.signature(self.kind.forward).parameters.keys().isdisjoint(names)

    @property
    def has_texts(self) -> bool:
        return self.task not in ("image-classifier", "speech-ctc", "audio-classifier")

    @property
    def is_generative(self) -> bool:
        return self.task in _GENERATIVE

    @property
    def is_decoder_only(self) -> bool:
        return self.is_generative and not self.takes("decoder_input_ids")

    @property
    def reads_texts(self) -> bool:
        """Whisper only writes them."""
        return self.has_texts and self.takes("input_ids")

    @property
    def sees(self) -> bool:
        """Whether its texts come with images."""
        return self.is_generative and self.takes("pixel_values", "flattened_patches")

    @property
    def hears(self) -> bool:
        return self.takes("input_features", "input_values")

    def usual_length(self) -> int:
        if self.task != "image-classifier":
            return min(self._positions or 512, _USUAL_LENGTH)
        side = getattr(self.config, "image_size", None) or _USUAL_IMAGE_SIDE
        return int(side if isinstance(side, int) else max(side))

    @property
    def most_length(self) -> int:
        is_rotary = getattr(self.text_config, "rope_parameters", None)
        is_bounded = self.has_texts and self._positions and not is_rotary
        return min(self._positions, MOST_LENGTH) if is_bounded else MOST_LENGTH

    def check_length(self, length: int) -> None:
        if length > self.most_length:
            raise InputError(f"{self.name} has {self.most_length} positions, fewer than {length}")

    @property
    def _positions(self) -> int:
        names = "max_position_embeddings", "max_target_positions"
        found = max(int(getattr(self.text_config, name, None) or 0) for name in names)
        # RoBERTa counts from 2, so its 514 positions serve 512 tokens.
        return found - 2 if found > 4 and (found - 2).bit_count() == 1 else found


def _locate(model: str) -> Path:
    from huggingface_hub import hf_hub_download

    path = Path(model).expanduser()
    if path.is_dir():
        pipeline = path / "model_index.json"
        return pipeline if pipeline.exists() else path / "config.json"
    if path.exists() or path.suffix == ".json" or model.startswith((".", "/", "~")):
        return path
    try:
        return Path(hf_hub_download(model, "config.json"))
    except Exception as error:  # the hub's errors share no base class
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{quote(model)} is no file or folder, and the Hugging Face hub gave no config for it "
            f"({cause}). A gated model needs `hf auth login`; a path to its config.json also "
            "works. A diffusers pipeline has none: `planner record --fake` sizes its script"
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
    raise cannot_model(wanted, hint)


def _check_counts(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            _check_counts(value)
        count = sum(n for n in (value if isinstance(value, list) else [value]) if type(n) is int)
        for pattern, most in _COUNTS.items():
            if pattern.fullmatch(name) and count > most:
                raise InputError(f"{name} is {count:,}, and fit builds at most {most:,}")
        if name == "num_hidden_layers" and type(value) is int and value < 1:
            raise InputError(f"{name} is {value}, so there is no model to build")


def _as_float(fields: dict[str, Any]) -> Any:
    """transformers 4 saves an infinite limit as `Infinity`, and version 5 as an object."""
    return float(str(fields["__float__"])) if fields.keys() == {"__float__"} else fields


def _fields_of(path: Path) -> dict[str, Any]:
    try:
        loose = json.loads(InputFile(path).utf8(), object_hook=_as_float)
        fields = msgspec.convert(loose, dict[str, Any])
        msgspec.convert(fields.get("architectures"), list[str] | None)
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"it is not a model's config: {error}") from None
    return fields


def _model_type(fields: dict[str, Any]) -> str:
    if "_diffusers_version" in fields or "_class_name" in fields:
        raise cannot_model(f"{quote(fields.get('_class_name'))}, which is from diffusers")
    model_type = fields.get("model_type")
    if not isinstance(model_type, str):
        hint = "; for an adapter, give its base model and --lora" if "peft_type" in fields else ""
        if not hint and "architecture" in fields:
            raise cannot_model(f"{quote(fields['architecture'])}, which is from timm")
        raise InputError(f"it is not a model's config: it has no model_type{hint}")
    if model_type not in CONFIG_MAPPING:
        model_type = fields["model_type"] = model_type.strip().lower()
    if model_type not in CONFIG_MAPPING or model_type.startswith("timm"):
        raise cannot_model(
            f"{quote(model_type)}: transformers {transformers.__version__} has no code for it, "
            "and fit runs none from a model's repository"
        )
    return model_type


def _parse(fields: dict[str, Any], task: str | None) -> Architecture:
    model_type = _model_type(fields)
    _check_counts(fields)
    text = fields.get("text_config")
    text = text if isinstance(text, dict) else {}
    quantized = fields.pop("quantization_config", None) or text.pop("quantization_config", None)
    quantization = read_quantization(quantized) if quantized else None
    name, task = _choose_head(fields, model_type, task)
    try:
        config = CONFIG_MAPPING[model_type].from_dict(_for_sizing(fields))
    except Exception as error:
        raise InputError(f"transformers refuses it: {' '.join(str(error).split())}") from None

    notes = []
    is_nested = not isinstance(config, getattr(transformers, name).config_class)
    if is_nested or (task == "causal-lm" and config.is_encoder_decoder):
        left_out = "its other parts" if is_nested else "the encoder"
        notes.append(f"{name} is the language model alone, so this answer leaves out {left_out}")
        config = config.get_text_config() if is_nested else config
    is_untied = fields.get("tie_word_embeddings") is False and not text.get("tie_word_embeddings")
    return Architecture(name, task, config, quantization, is_untied, notes=tuple(notes))


def read_architecture(model: str, task: str | None) -> Architecture:
    """`model` is a config.json, a folder that holds one, or a name on the hub."""
    task = task and known_word("task", task, tuple(TASKS))
    path = _locate(model)
    with naming_file(path if Path(model).is_dir() else model):
        architecture = _parse(_fields_of(path), task)
    beside = path.with_name("preprocessor_config.json")
    if path.name == "config.json" and (architecture.sees or architecture.hears) and beside.exists():
        with naming_file(beside):
            return replace(architecture, preprocessor=_fields_of(beside))
    return architecture
