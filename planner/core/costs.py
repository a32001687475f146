"""The one cost model: how long a kernel takes on a card, from its traffic and its arithmetic.

`planner.recording.pytorch.estimates` works out those two for each of PyTorch's operators.
"""

from planner.core.cards import CARDS, DEFAULT_CARD, Card
from planner.core.trace import Trace

LAUNCH_NS = 2_000  # the least that a kernel takes, however small

# The shares of an H100's published rates that kernels of each kind reach.
PRODUCT_RATE = 0.70
# Rows that do not start on 16 bytes, as with GPT-2's 50,257 words, get cuBLAS's older kernels.
UNALIGNED_RATE, UNALIGNED_MOST_TFLOPS = 0.35, 170
CONVOLUTION_RATE = 0.40
DEPTHWISE_RATE = 0.12  # of the float32 rate, since one channel cannot fill a tensor core
ATTENTION_RATE = 0.35
ATTENTION_RATE_WITH_DROPOUT = 0.22  # a random number for each score
VECTOR_BANDWIDTH = 0.85
STRIDED_BANDWIDTH = 0.45  # without 16-byte loads: broadcasts, slices and mixed types
PERMUTED_BANDWIDTH = 0.30  # neighbouring threads touch addresses that are far apart
REDUCTION_BANDWIDTH = 0.60
SCATTER_BANDWIDTH = 0.30

# Kernels that give each row, or each head of a window, a block of threads, however little it has
# to do. These are the nanoseconds for which one block keeps a multiprocessor, forward and backward.
NORM_ROW_NS = 170, 250
ATTENTION_HEAD_NS = 1_300, 5_000

_GEFORCE_HEADROOM = 2  # its tensor cores are held to half their rate when they sum in float32
_BEST_RATE = 0.92


def moving_ns(moved_bytes: float, card: Card, share: float = VECTOR_BANDWIDTH) -> float:
    """`moved_bytes` counts what is read and what is written.

    A slow kernel is bound by its instructions, so it does better where each multiprocessor has
    less bandwidth to fill.
    """
    each, on_h100 = (c.gigabytes_per_second / c.multiprocessors for c in (card, CARDS["h100"]))
    share = min(share * on_h100 / each, VECTOR_BANDWIDTH) if share < VECTOR_BANDWIDTH else share
    return moved_bytes / card.gigabytes_per_second / share


def tensor_core_share(share: float, card: Card) -> float:
    return min(share * _GEFORCE_HEADROOM, _BEST_RATE) if card.is_geforce else share


def blocks_ns(blocks: int, each_ns: int, card: Card) -> float:
    return blocks * each_ns / card.multiprocessors


def computing_ns(flops: float, tflops: float, share: float) -> float:
    return flops / (tflops * 1000 * share)


def fused_kernel_ns(moved_bytes: int, flops: int, card: Card) -> int:
    """A kernel that a compiler generates, or that a pass adds.

    `flops` are those of 16-bit matrix products. Elementwise arithmetic hides behind the traffic.
    """
    computing = computing_ns(flops, card.half_tflops, tensor_core_share(PRODUCT_RATE, card))
    return LAUNCH_NS + int(max(computing, moving_ns(moved_bytes, card)))


def card_of(trace: Trace) -> Card:
    """The card that a trace's costs were estimated for, or else the default one."""
    return CARDS.get(str(trace.source.get("cost_model")), DEFAULT_CARD)


def imported_operator_ns(flops: int, moved_bytes: int) -> int:
    """For execution traces, which name no card. Their digests cover these costs, and saved plans
    rely on the digests, so the figures must never change."""
    return 3_000 + max(flops // 100_000, moved_bytes // 2_000)
