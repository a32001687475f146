"""The GPUs that costs can be estimated for, with NVIDIA's published figures."""

import re
from dataclasses import dataclass, replace

from planner.core.errors import InputError, quote, suggest

_MIB = 2**20


@dataclass(frozen=True)
class Card:
    name: str
    memory_mib: int  # as nvidia-smi shows it, which is less than the name on the box with ECC on
    half_tflops: float  # dense, on tensor cores, summing in float32
    tf32_tflops: float
    float32_tflops: float
    gigabytes_per_second: int
    capability: tuple[int, int]
    pcie_generation: int  # with 16 lanes
    multiprocessors: int

    @property
    def is_geforce(self) -> bool:
        return self.name.startswith("rtx")

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib * _MIB

    @property
    def link_bytes_per_second(self) -> int:
        """What copies of pinned memory usually reach each way: 80% of the link's rate."""
        return 12_500_000_000 << (self.pcie_generation - 3)

    @property
    def cublas_workspace_bytes(self) -> int:
        """PyTorch keeps one of these for each thread that multiplies matrices."""
        return 32 * _MIB if self.capability >= (9, 0) else 8 * _MIB + 128 * 1024


CARDS = {
    card.name: card
    for card in (
        Card("b200", 183359, 2250, 1100, 75, 7700, (10, 0), 5, 148),
        Card("h200", 143771, 989, 495, 67, 4800, (9, 0), 5, 132),
        Card("h100", 81559, 989, 495, 67, 3350, (9, 0), 5, 132),
        Card("h100-pcie", 81559, 756, 378, 51, 2000, (9, 0), 5, 114),
        Card("a100", 81920, 312, 156, 19.5, 2039, (8, 0), 4, 108),
        Card("a100-40gb", 40960, 312, 156, 19.5, 1555, (8, 0), 4, 108),
        Card("l40s", 46068, 362, 183, 91.6, 864, (8, 9), 4, 142),
        Card("l4", 23034, 121, 60, 30.3, 300, (8, 9), 4, 58),
        Card("a10", 23028, 125, 62.5, 31.2, 600, (8, 6), 4, 72),
        Card("a6000", 49140, 155, 77.4, 38.7, 768, (8, 6), 4, 84),
        Card("rtx5090", 32607, 210, 105, 105, 1792, (12, 0), 5, 170),
        Card("rtx4090", 24564, 165, 82.6, 82.6, 1008, (8, 9), 4, 128),
        Card("rtx4080", 16376, 97.5, 48.7, 48.7, 717, (8, 9), 4, 76),
        Card("rtx3090", 24576, 71, 35.6, 35.6, 936, (8, 6), 4, 82),
        Card("rtx3060", 12288, 25.5, 12.7, 12.7, 360, (8, 6), 4, 28),
        Card("t4", 15360, 65, 8.1, 8.1, 320, (7, 5), 3, 40),
        Card("v100", 16384, 125, 15.7, 15.7, 900, (7, 0), 3, 80),
        Card("v100-32gb", 32768, 125, 15.7, 15.7, 900, (7, 0), 3, 80),
    )
}
DEFAULT_CARD = CARDS["h100"]


def _plain(name: str) -> str:
    return re.sub(r"nvidia|geforce|tesla|rtx|sxm\d?|hbm\d?e?|80\s*gb|[\W_]", "", name.lower())


def _named(name: str) -> Card | None:
    for card in CARDS.values():
        size = f"{card.memory_mib / 1024:.0f}gb"
        if _plain(name) in (_plain(card.name), _plain(card.name + size)):
            return card
    return None


def find_card(name: str) -> Card:
    """`rtx4090`, `RTX 4090` and `NVIDIA GeForce RTX 4090` are one card."""
    if card := _named(name):
        return card
    raise InputError(f"unknown GPU {quote(name)}; {suggest(name, CARDS)}")


def nearest_card(name: str, capability: tuple[int, int], memory_bytes: int) -> Card:
    """Any device, with the rates of the card that is most like it: by name, or else by
    architecture and then by size."""

    def distance(card: Card) -> tuple[int, int, int]:
        major, minor = (abs(a - b) for a, b in zip(card.capability, capability, strict=True))
        return major, minor, abs(card.memory_bytes - memory_bytes)

    like = _named(name) or min(CARDS.values(), key=distance)
    return replace(like, memory_mib=memory_bytes // _MIB, capability=capability)
