"""What is to be run, apart from the model, and on what."""

from dataclasses import dataclass

from planner.core.cards import Card
from planner.core.errors import InputError, quote, suggest

# For each: the type of the weights, and that of autocast, if it is on.
PRECISIONS = {
    "bf16": ("bfloat16", None),
    "fp16": ("float16", None),
    "fp32": ("float32", None),
    "bf16-mixed": ("float32", "bfloat16"),
    "fp16-mixed": ("float32", "float16"),
}
OPTIMIZERS = ("adamw", "adamw-foreach", "adamw-8bit", "adam", "adafactor", "sgd")
PREPARATIONS = ("peft", "trl")  # of a bitsandbytes model for training
MOST_BATCH, MOST_LENGTH = 2**20, 2**24
_OTHER_NAMES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "adamw-torch": "adamw-foreach",
    "adamw-torch-fused": "adamw",
    "adamw-bnb-8bit": "adamw-8bit",
}


def known_word(what: str, word: str, choices: tuple[str, ...]) -> str:
    plain = word.strip().lower().replace("_", "-")
    if (plain := _OTHER_NAMES.get(plain, plain)) not in choices:
        raise InputError(f"fit cannot model the {what} {quote(word)}; {suggest(plain, choices)}")
    return plain


@dataclass(frozen=True, kw_only=True)
class Setup:
    batch: int  # on each rank, in each forward pass
    length: int  # of a text, or the side of an image
    target_length: int | None = None
    images: int = 0  # in each text
    image_size: int | None = None
    audio_seconds: float | None = None  # in each sample
    precision: str = "bf16"
    optimizer: str = "adamw"
    lora: int | None = None
    lora_targets: tuple[str, ...] | None = None
    lora_dropout: float = 0.0
    four_bit: bool = False
    prepared_by: str = "peft"
    float32_adapters: bool = False
    checkpointing: bool = False
    offload: bool = False  # of the checkpoints
    chunked_loss: bool = False
    accumulate: int = 1
    ranks: int = 1
    inference: bool = False

    def __post_init__(self) -> None:
        for is_wrong, cause in (
            (
                self.four_bit and not (self.lora or self.inference),
                "4-bit weights cannot be trained: add --lora RANK or --inference",
            ),
            (self.float32_adapters and not self.lora, "--float32-adapters needs --lora RANK"),
            (
                (self.lora_targets or self.lora_dropout) and not self.lora,
                "--lora-targets and --lora-dropout need --lora RANK",
            ),
            (not 0 <= self.lora_dropout < 1, "--lora-dropout must be at least 0 and below 1"),
            (
                self.inference and (self.checkpointing or self.chunked_loss or self.accumulate > 1),
                "--checkpointing, --offload, --chunked-loss and --accumulate are for training, "
                "not for --inference",
            ),
            (self.ranks > 1 and not self.can_be_sharded, f"fit cannot model FSDP with {self._odd}"),
        ):
            if is_wrong:
                raise InputError(cause)

    @property
    def can_be_sharded(self) -> bool:
        return self._odd is None

    @property
    def _odd(self) -> str | None:
        if self.chunked_loss:
            return "--chunked-loss"
        if self.inference or self.four_bit:
            return "--inference" if self.inference else "4-bit weights"
        return self.optimizer if self.optimizer in ("adafactor", "adamw-8bit") else None


@dataclass(frozen=True)
class Machine:
    card: Card
    capacity_bytes: int
    context_bytes: int
    link_bytes_per_second: int
    host_bytes: int | None = None  # None is no limit

    @property
    def room(self) -> int:
        """What PyTorch's allocator may reserve."""
        return self.capacity_bytes - self.context_bytes

    def has_host_room(self, needed: int) -> bool:
        return self.host_bytes is None or needed <= self.host_bytes


def cannot_model(what: str, hint: str = "") -> InputError:
    elsewhere = "`planner record --fake` sizes any script without a GPU"
    return InputError(
        f"fit cannot model {what}; {hint}{'. Otherwise, ' if hint else ''}{elsewhere}"
    )
