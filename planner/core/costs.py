"""The one cost model: how long a kernel takes on a card, from its traffic and its arithmetic.

`planner.recording.pytorch.estimates` works out those two for each of PyTorch's operators.
"""

from planner.core.cards import CARDS, DEFAULT_CARD, Card
from planner.core.trace import Trace

LAUNCH_NS = 2_000  # the least that a kernel takes, however small

# The shares of a card's published rates that kernels of each kind reach.
PRODUCT_RATE = 0.70
# Rows that do not start on 16 bytes, as with GPT-2's 50,257 words, get cuBLAS's older kernels.
UNALIGNED_RATE, UNALIGNED_MOST_TFLOPS = 0.35, 170
CONVOLUTION_RATE = 0.40
DEPTHWISE_RATE = 0.20  # of the float32 rate, since one channel cannot fill a tensor core
ATTENTION_RATE = 0.35
ATTENTION_RATE_WITH_DROPOUT = 0.22  # a random number for each score
VECTOR_BANDWIDTH = 0.85
STRIDED_BANDWIDTH = 0.45  # without 16-byte loads: broadcasts, transposes and mixed types
REDUCTION_BANDWIDTH = 0.60
SCATTER_BANDWIDTH = 0.30


def moving_ns(moved_bytes: float, card: Card, share: float = VECTOR_BANDWIDTH) -> float:
    """`moved_bytes` counts what is read and what is written."""
    return moved_bytes / card.gigabytes_per_second / share


def computing_ns(flops: float, tflops: float, share: float) -> float:
    return flops / (tflops * 1000 * share)


def fused_kernel_ns(moved_bytes: int, flops: int, card: Card) -> int:
    """A kernel that a compiler generates, or that a pass adds.

    `flops` are those of 16-bit matrix products. Elementwise arithmetic hides behind the traffic.
    """
    computing = computing_ns(flops, card.half_tflops, PRODUCT_RATE)
    return LAUNCH_NS + int(max(computing, moving_ns(moved_bytes, card)))


def card_of(trace: Trace) -> Card:
    """The card that a trace's costs were estimated for, or else the default one."""
    return CARDS.get(str(trace.source.get("cost_model")), DEFAULT_CARD)


def imported_operator_ns(flops: int, moved_bytes: int) -> int:
    """For execution traces, which name no card. Their digests cover these costs, and saved plans
    rely on the digests, so the figures must never change."""
    return 3_000 + max(flops // 100_000, moved_bytes // 2_000)
