"""The bytes of quantized weights, by the format that a config names."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import msgspec

from planner.core.cards import Card
from planner.core.errors import InputError, quote
from planner.diagnosis.fit.setups import Setup, cannot_model

_Positive = Annotated[int, msgspec.Meta(ge=1)]
_LEAST_CAPABILITY = {"fp8": (8, 9), "mxfp4": (7, 5)}


class _Fields(msgspec.Struct):
    """Of a `quantization_config`."""

    quant_method: str = "bitsandbytes"  # whose early configs name no method
    bits: Annotated[int, msgspec.Meta(ge=1, le=8)] = 4
    group_size: int = 128  # -1 is a whole row
    weight_block_size: tuple[_Positive, _Positive] | None = (128, 128)
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    bnb_4bit_use_double_quant: bool = False
    dequantize: bool = False
    modules_to_not_convert: list[str] | None = None
    llm_int8_skip_modules: list[str] | None = None
    ignored_layers: list[str] | None = None
    dynamic: dict[str, Any] | None = None  # GPTQ's rules; "-:" starts one that leaves layers out


def _groups(count: int, size: int) -> int:
    return -(-count // size) if size > 0 else 1


def _bitsandbytes(fields: _Fields, rows: int, columns: int) -> int:
    if fields.load_in_8bit:
        return rows * columns + 4 * rows
    scales = _groups(rows * columns, 64)
    nested = scales + 4 * _groups(scales, 256)
    return (rows * columns + 1) // 2 + (nested if fields.bnb_4bit_use_double_quant else 4 * scales)


def _awq(fields: _Fields, rows: int, columns: int) -> int:
    """Each group has a 16-bit scale and a packed zero point."""
    groups = rows * _groups(columns, fields.group_size)
    return (rows * columns + groups) * fields.bits // 8 + 2 * groups


def _fp8(fields: _Fields, rows: int, columns: int) -> int:
    height, width = fields.weight_block_size or (rows, columns)
    return rows * columns + 4 * _groups(rows, height) * _groups(columns, width)


_MATRIX_BYTES: dict[str, Callable[[_Fields, int, int], int]] = {
    "bitsandbytes": _bitsandbytes,
    "awq": _awq,
    "gptq": lambda fields, rows, columns: _awq(fields, rows, columns) + 4 * columns,
    "fp8": _fp8,
    "fbgemm_fp8": lambda _, rows, columns: rows * columns + 4 * rows,
    "mxfp4": lambda _, rows, columns: rows * (columns // 2 + _groups(columns, 32)),
}


@dataclass(frozen=True)
class Quantization:
    fields: _Fields

    @property
    def method(self) -> str:
        return self.fields.quant_method

    @property
    def packs_linear_layers(self) -> bool:
        return self.method != "mxfp4"

    @property
    def packs_experts(self) -> bool:
        """Those that `transformers` stores as one tensor for each layer."""
        return self.method != "bitsandbytes"

    def matrix_bytes(self, rows: int, columns: int) -> int:
        return _MATRIX_BYTES[self.method](self.fields, rows, columns)

    @property
    def share_of_scales(self) -> float:
        """In the bytes of a bitsandbytes weight."""
        side = 4096
        codes = side**2 // (1 if self.fields.load_in_8bit else 2)
        return 1 - codes / self.matrix_bytes(side, side)

    def skips(self, module: str) -> bool:
        return bool(self._skipped.search(module))

    @cached_property
    def _skipped(self) -> re.Pattern[str]:
        """Checkpoints name modules as older layouts had them, so any run of whole names counts."""
        fields = self.fields
        names = [rule[2:] for rule in fields.dynamic or () if rule.startswith("-:")]
        names += fields.modules_to_not_convert or fields.ignored_layers or ()
        names += fields.llm_int8_skip_modules or ()
        pieces = (name.replace("\\", "").strip("^$").removeprefix("model.") for name in names)
        patterns = (".*".join(map(re.escape, re.split(r"\.?\*", piece))) for piece in pieces)
        return re.compile(rf"(^|\.)({'|'.join(patterns) or '(?!)'})(\.|$)")

    def why_unpacked(self, setup: Setup, card: Card) -> str | None:
        """Why `from_pretrained` gives this run plain weights, if it does."""
        method, is_trained = self.method, not (setup.inference or setup.lora)
        if self.fields.dequantize or method == "compressed-tensors":
            return f"transformers unpacks these {method} weights before it uses them"
        if card.capability < _LEAST_CAPABILITY.get(method, (0, 0)):
            return f"transformers unpacks {method} weights on this card, which lacks the kernels"
        if (method == "mxfp4" and not setup.inference) or (method == "fp8" and is_trained):
            config = "Mxfp4Config" if method == "mxfp4" else "FineGrainedFP8Config"
            return (
                f"{method} weights cannot be trained, so they are loaded with "
                f"quantization_config={config}(dequantize=True)"
            )
        if is_trained:
            raise InputError(f"{method} weights cannot be trained: add --lora RANK or --inference")
        return None


FOUR_BIT = Quantization(_Fields(load_in_4bit=True, bnb_4bit_use_double_quant=True))


def read_quantization(config: Any) -> Quantization:
    try:
        fields = msgspec.convert(config, _Fields, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"quantization_config: {error}") from None
    method = fields.quant_method = fields.quant_method.strip().lower()
    if method == "bitsandbytes" and not (fields.load_in_4bit or fields.load_in_8bit):
        raise cannot_model("weights whose quantization_config names no method")
    if method not in (*_MATRIX_BYTES, "compressed-tensors"):
        known = f"it knows {', '.join(_MATRIX_BYTES)} and compressed-tensors"
        raise cannot_model(f"weights quantized with {quote(method)}", known)
    return Quantization(fields)
