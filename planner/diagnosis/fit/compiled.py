"""The remedies that use `planner.compile`.

Compiling would take minutes, so the sizes come from a recording in which each block keeps only its
input, as it does under `planner.compile` at its leanest. `Policy` then makes the choices that it
makes in a real run. The sizes err on the high side, since the printed budget has to hold.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from torch import nn

from planner.core import costs
from planner.core.budget import Budget
from planner.diagnosis.fit import packed_layers, scans
from planner.diagnosis.fit.batches import shortest_text
from planner.diagnosis.fit.largest import bisected
from planner.diagnosis.fit.models import blocks_of
from planner.diagnosis.fit.remedies import Remedy
from planner.diagnosis.fit.setups import Setup
from planner.diagnosis.fit.trials import Trials
from planner.training.policy import COMPILED_LOSS_COPIES, Policy

_ALLOCATOR_CAP = 1.05  # times the budget, within which `planner.compile` keeps the allocator
_BUDGET_BITS = 7  # significant ones, so that it prints as a short number
_MARGIN, _MARGIN_BYTES = 1.03, 2**24  # for oversized blocks and small tensors
# Whole tensors of a block's input's size, beside attention's, while the rest of it runs in parts:
# the input, the gradient that arrives and the one that leaves, and the like in the middle.
_WHOLE_ROWS = 8
_PINNED_SLACK = 1.125  # pinned memory is taken in slabs
_HOST_BYTES_PER_NS = 50  # two channels of DDR5
_HOST_PASSES = 3  # over the gradients, to clip them or to add to them
_LONGER = 1.1  # how much longer a text must be for a second line to be worth showing
_CONFIRMATIONS = 3


def _nbytes(weights: Iterator[nn.Parameter] | list[nn.Parameter]) -> int:
    return sum(weight.untyped_storage().nbytes() for weight in weights)


@dataclass(frozen=True)
class _Weights:
    """Bytes of the largest block, and of the largest weight outside the blocks."""

    block: int
    block_gradients: int
    outer: int
    outer_gradient: int
    largest_trained: int
    scales: int  # of all quantized weights, which stay on the device
    head_width: int
    head_elements: int
    has_rowwise_blocks: bool

    @classmethod
    def of(cls, trials: Trials, setup: Setup) -> "_Weights":
        module = trials.model.module
        blocks = [list(block.parameters()) for block in blocks_of(module)] or [[]]
        inside = {weight for block in blocks for weight in block}
        outer = [weight for weight in module.parameters() if weight not in inside]
        packed = _nbytes(w for w in module.parameters() if not w.is_floating_point())
        quantization = trials.model.quantization(setup)
        head = module.get_output_embeddings()
        return cls(
            max(map(_nbytes, blocks)),
            max(_nbytes(w for w in block if w.requires_grad) for block in blocks),
            max((weight.nbytes for weight in outer), default=0),
            max((weight.nbytes for weight in outer if weight.requires_grad), default=0),
            max((w.nbytes for w in module.parameters() if w.requires_grad), default=0),
            int(packed * quantization.share_of_scales) if quantization else 0,
            getattr(head, "out_features", 0),
            getattr(head, "out_features", 0) * getattr(head, "in_features", 0),
            not (any(packed_layers.stacked_experts(module)) or scans.has_scans(module)),
        )


class _Estimate:
    """Of one line, for texts `scale` times as long as those of a recording."""

    def __init__(
        self, trials: Trials, lean: Setup, weights: _Weights, policy: Policy, scale: float = 1
    ) -> None:
        self._lean, self._weights, self._policy, self._scale = lean, weights, policy, scale
        self._machine = trials.machine
        run, self._sizing, outline = trials.trial(lean)
        assert outline
        self._outline, self._parts = outline, self._sizing.largest
        self._checkpoints = scale * int(run.pinned.sum())
        self._input = scale * int(run.pinned.max(initial=0))
        self._state = trials.state_bytes(lean)
        self.budget = policy.budget.bytes_of(0)
        self.streams = policy.streams_weights(self.budget, self._state, on_device=False)

    @cached_property
    def _block_bytes(self) -> float:
        """In one block's backward pass, apart from its weights and their gradients."""
        weights, outline = self._weights, self._outline
        whole = self._scale * self._parts["activations"]
        if not (weights.has_rowwise_blocks and outline.attention_bytes and self._lean.chunked_loss):
            return whole
        rest = self._scale * (outline.attention_bytes + outline.between_bytes)
        # Weights may be cast or unpacked, and their gradients are summed over the parts in float32.
        copies = weights.block * (4 if weights.scales else 1) + 2 * weights.block_gradients
        return rest + _WHOLE_ROWS * self._input + copies

    @cached_property
    def _head_bytes(self) -> float:
        """Of a head and its loss in the smallest parts that the policy would choose."""
        weights, lean = self._weights, self._lean
        if not lean.chunked_loss:
            return 0  # it was recorded whole
        rows = max(int(self._scale * lean.batch * lean.length), 1)
        logits = COMPILED_LOSS_COPIES * 4 * rows * weights.head_width
        parts = self._policy.parts(rows, 0, lambda count: logits // count, lambda _: True)
        beside = self._scale * self._outline.between_bytes + _WHOLE_ROWS * self._input
        return logits / parts + beside + weights.outer / 2 + 3 * weights.outer_gradient

    @cached_property
    def least_bytes(self) -> float:
        weights, parts = self._weights, self._parts
        moments = parts["optimizer_state"] / max(parts["gradients"], 1)
        if self.streams:
            # This block's weights and the next one's, and the last one's gradients on their way.
            block = self._block_bytes + 2 * (weights.block + weights.block_gradients + self._input)
            update = (3 + moments) * weights.largest_trained
            work = max(block, self._head_bytes + weights.outer + weights.block, update)
            held = weights.scales + work + weights.outer_gradient
        else:
            # Checkpoints go as gradients come, unless those are there from an earlier batch.
            kept = self._checkpoints * (self._policy.link is None), parts["gradients"]
            early = weights.outer_gradient + weights.block_gradients
            both = sum(kept) if self._lean.accumulate > 1 else max(kept)
            work = max(self._block_bytes + early, self._head_bytes, 2 * weights.largest_trained)
            held = self._state - parts["gradients"] + both + work
        libraries = 2 * self._machine.card.cublas_workspace_bytes
        return _MARGIN * (held + libraries) + _MARGIN_BYTES

    @property
    def host_bytes(self) -> int:
        if self._policy.link is None:
            return 0
        arriving = self._parts["gradients"] * (self._lean.accumulate > 1)
        held = self._checkpoints + (self._state + arriving) * self.streams
        return int(_PINNED_SLACK * held) + 2 * self._weights.outer * self.streams

    @property
    def fits(self) -> bool:
        return self.least_bytes <= self.budget and self._machine.has_host_room(self.host_bytes)

    @property
    def sample_ns(self) -> float:
        lean, outline, parts = self._lean, self._outline, self._parts
        spare, away = int(self.budget - self.least_bytes), 0.0  # the share that stays on the host
        if self.streams:
            frozen = max(parts["weights"] - parts["gradients"], 0)
            is_hidden = self._policy.hides_fetches(frozen, outline.forward_ns + outline.backward_ns)
            kept = min(spare, self._state - frozen * is_hidden)
            spare, away = spare - kept, 1 - kept / self._state
        repeated = outline.repeated_ns * max(1 - spare / max(outline.repeated_bytes, 1), 0)
        forward, backward = outline.forward_ns, outline.backward_ns + repeated
        update, card = self._sizing.update_ns, self._machine.card
        if lean.chunked_loss:  # the recording makes the logits twice, and a split loss only once
            rows = lean.batch * lean.length
            backward -= costs.fused_kernel_ns(0, 2 * rows * self._weights.head_elements, card)
        if link := self._policy.link:
            per_byte, on_host = 1e9 / link, _HOST_PASSES * parts["gradients"] / _HOST_BYTES_PER_NS
            # Copies hide behind the blocks' kernels, but not those of the embedding and the head.
            fetched = away * parts["weights"] * per_byte
            sent = max(self._checkpoints - spare, 0) * per_byte
            outer = away * (2 * self._weights.outer + self._weights.outer_gradient) * per_byte
            forward = max(forward, fetched, sent) + outer
            backward = max(backward, fetched + sent) + away * on_host
            trained = 2 * parts["gradients"] + parts["optimizer_state"]
            update = max(update, away * trained * per_byte)
        return (lean.accumulate * (forward + backward) + update) / (lean.accumulate * lean.batch)


def _budget_for(room: int) -> int:
    most = int(room / _ALLOCATOR_CAP)
    dropped = max(most.bit_length() - _BUDGET_BITS, 20)
    return most >> dropped << dropped


def _longest(trials: Trials, lean: Setup, weights: _Weights, policy: Policy) -> int | None:
    """Masks may come in at some length, and grow with its square, so a recording confirms it."""
    if not trials.architecture.has_texts:
        return None

    def last_from(recorded: Setup, high: int) -> int:
        def fits(length: int) -> bool:
            return _Estimate(trials, recorded, weights, policy, length / recorded.length).fits

        return bisected(max(lean.length, shortest_text(trials.model, lean)), high, fits)

    length = last_from(lean, trials.architecture.most_length + 1)
    for _ in range(_CONFIRMATIONS):
        longer = replace(lean, length=length)
        if _Estimate(trials, longer, weights, policy).fits:
            return length
        length = last_from(longer, length)
    return lean.length


def _line(policy: Policy, is_packed: bool) -> str:
    budget = policy.budget.bytes_of(0)
    size = f"{budget / 2**30:g}GiB" if budget % 2**27 == 0 else f"{budget >> 20}MiB"
    call = f'model = planner.compile(model, budget="{size}", optimizer=optimizer'
    if policy.link is None:
        return f"{call})"
    limit = "" if policy.host_budget is None else f", host_budget={policy.host_budget}"
    where = 'with device_map="cpu"' if is_packed else "on the host"
    return f'# Load the model {where}.\n{call}, link="{policy.link / 1e9:g}GB/s"{limit})'


def _remedies(trials: Trials, setup: Setup) -> list[Remedy]:
    architecture, machine = trials.architecture, trials.machine
    lean = replace(
        setup, checkpointing=True, offload=True, chunked_loss=architecture.is_decoder_only
    )
    trials.prepare(lean)
    weights, budget = _Weights.of(trials, lean), Budget.parse(max(_budget_for(machine.room), 1))
    plain = trials.size(setup)
    found: list[Remedy] = []
    for policy in (
        Policy(budget),
        Policy(budget, machine.link_bytes_per_second, machine.host_bytes),
    ):
        if not (estimate := _Estimate(trials, lean, weights, policy)).fits:
            continue
        longest = _longest(trials, lean, weights, policy)
        if found and (longest or 0) <= _LONGER * (found[0].largest_length or 0):
            continue
        # The line that needs no host comes first, since the estimates cannot tell them apart.
        overheads = [remedy.time_overhead for remedy in found]
        overhead = max([estimate.sample_ns / plain.sample_ns - 1, *overheads])
        name = "planner.compile with the host" if policy.link else "planner.compile"
        found.append(
            Remedy(
                name,
                estimate.budget,
                int(estimate.budget * _ALLOCATOR_CAP),
                estimate.host_bytes,
                longest,
                overhead,
                True,
                _line(policy, bool(weights.scales)),
                None,
            )
        )
    return found


def compiled(trials: Trials, setup: Setup) -> list[Remedy]:
    """`planner.compile` steps only PyTorch's and transformers' optimizers in slices."""
    quantization = trials.model.quantization(setup)
    has_own_kernels = quantization and quantization.method != "bitsandbytes"
    if setup.inference or setup.ranks > 1 or setup.optimizer == "adamw-8bit" or has_own_kernels:
        return []
    return _remedies(trials, setup)
