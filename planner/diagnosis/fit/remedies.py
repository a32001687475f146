"""Changes that make a run fit. Each is tried, so its figures are those of a recording."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from planner.core.errors import BudgetError
from planner.core.verify import verify
from planner.diagnosis.fit.models import lora_options
from planner.diagnosis.fit.setups import Setup
from planner.diagnosis.fit.trials import Trials
from planner.passes.splitting import in_parts
from planner.strategies.solving import solve

_LORA_RANK = 16
_STATE = ("weights", "gradients", "optimizer_state")
_MOST_DOUBLINGS = 8
_TRIES_OF_RANKS = 2
_GATHERED_SHARE = 0.1  # of the weights, roughly: the embeddings, the head and two blocks
_COMPILED_SHARE = 0.95  # of the room; the rest is for what the allocator wastes
_PARTS = 8  # of the loss head; searching for the best count would take longer than all the rest
_BUDGET_STEP = 2**28
_EXPANDABLE = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


@dataclass(frozen=True)
class Remedy:
    name: str
    peak_bytes: int
    reserved_bytes: int
    time_overhead: float  # kernel time for each sample, against the run as it was asked for
    same_training: bool  # whether the same weights are trained on the same card
    code: str
    options: str | None  # those of `fit` that describe it, where there are any


def _changes(trials: Trials, old: Setup, new: Setup) -> list[tuple[str, str, str]]:
    """For each: its name, the line to paste, and the options of `fit`."""
    changes = []
    if new.four_bit != old.four_bit:
        quantization = (
            'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
            'bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="bfloat16")'
        )
        code = f"model = type(model).from_pretrained(name, quantization_config={quantization})"
        changes.append(("4-bit weights", code, "--4bit"))
    if new.lora and not old.lora:
        options = lora_options(trials.architecture.task, new.lora)
        config = f"peft.LoraConfig({', '.join(f'{k}={v!r}' for k, v in options.items())})"
        code = f"model = peft.get_peft_model(model, {config}, autocast_adapter_dtype=False)"
        changes.append((f"LoRA of rank {new.lora}", code, f"--lora {new.lora}"))
    if new.ranks != old.ranks:
        code = (
            f"TrainingArguments(..., fsdp=True)  # and start it with torchrun on {new.ranks} GPUs"
        )
        changes.append((f"FSDP on {new.ranks} ranks", code, f"--ranks {new.ranks}"))
    if new.checkpointing != old.checkpointing:
        changes.append(
            ("checkpointing", "model.gradient_checkpointing_enable()", "--checkpointing")
        )
    if new.batch != old.batch and new.inference:
        changes.append((f"batch {new.batch}", f"batch_size = {new.batch}", f"--batch {new.batch}"))
    elif new.batch != old.batch:
        sizes = f"per_device_train_batch_size={new.batch}"
        code = f"TrainingArguments(..., {sizes}, gradient_accumulation_steps={new.accumulate})"
        name = f"batch {new.batch}, accumulated {new.accumulate} times"
        changes.append((name, code, f"--batch {new.batch} --accumulate {new.accumulate}"))
    return changes


def _remedy(trials: Trials, old: Setup, new: Setup | None) -> list[Remedy]:
    if new is None or not trials.fits(new):
        return []
    names, lines, options = zip(*_changes(trials, old, new), strict=True)
    sizing = trials.size(new)
    return [
        Remedy(
            " + ".join(names),
            sizing.peak_bytes,
            sizing.reserved_bytes,
            sizing.sample_ns / trials.size(old).sample_ns - 1,
            (new.lora, new.four_bit, new.ranks) == (old.lora, old.four_bit, old.ranks),
            "\n".join(lines),
            " ".join(options),
        )
    ]


def _leaves_room(trials: Trials, setup: Setup) -> bool:
    """Whether there is any for activations."""
    return sum(map(trials.size(setup).largest.__getitem__, _STATE)) < trials.room


def _in_smaller_batches(trials: Trials, setup: Setup) -> Setup | None:
    """The largest that fits and divides the whole, so that the updates stay the same."""
    whole = setup.batch * setup.accumulate
    most = min(trials.batch_ceiling(setup), setup.batch - 1) if _leaves_room(trials, setup) else 0
    for batch in (batch for batch in range(most, 0, -1) if whole % batch == 0):
        smaller = replace(setup, batch=batch, accumulate=1 if setup.inference else whole // batch)
        if trials.fits(smaller):
            return smaller
    return None


def _with_what_it_takes(trials: Trials, asked: Setup, setup: Setup) -> Setup | None:
    """`setup` has the activations of `asked`, more or less, which saves trying it in vain."""
    if trials.size(asked).largest["activations"] < trials.room and trials.fits(setup):
        return setup
    setup = trials.checkpointed(setup)
    return setup if trials.fits(setup) else _in_smaller_batches(trials, setup)


def _same_training(trials: Trials, setup: Setup) -> list[Remedy]:
    sizing, found = trials.size(setup), []
    if (reserved := sizing.expandable_reserved_bytes) <= trials.room:
        name = "expandable segments"
        found.append(Remedy(name, sizing.peak_bytes, reserved, 0, True, _EXPANDABLE, None))
    found += _remedy(trials, setup, smaller := _in_smaller_batches(trials, setup))
    if (checkpointed := trials.checkpointed(setup)) != setup:
        both = None if smaller else _with_what_it_takes(trials, setup, checkpointed)
        found += _remedy(trials, setup, both or checkpointed)
    return found


def _compiled(trials: Trials, setup: Setup) -> list[Remedy]:
    """From the plan for the uncompiled step. Fused kernels hold less, and run faster."""
    if setup.inference or setup.four_bit or setup.ranks > 1 or not _leaves_room(trials, setup):
        return []
    budget = int(trials.room * _COMPILED_SHARE) // _BUDGET_STEP * _BUDGET_STEP
    plain = replace(setup, checkpointing=False)
    recorded = trials.trace(plain)
    trace = in_parts(recorded, _PARTS)
    try:
        figures = verify(trace, solve(trace, "joint:effort=0.1", budget, budget_on="live"))
    except BudgetError:
        return []
    slowdown = (trace.cost + figures.recompute_cost) / recorded.cost
    slowdown *= trials.size(plain).sample_ns / trials.size(setup).sample_ns
    code = f'model = planner.compile(model, budget="{budget / 2**30:g}GiB", optimizer=optimizer)'
    reserved = int(figures.live_bytes / _COMPILED_SHARE)
    lines = f"{_EXPANDABLE}\n{code}"
    return [
        Remedy("planner.compile", figures.live_bytes, reserved, slowdown - 1, True, lines, None)
    ]


def _fewer_trained_weights(trials: Trials, setup: Setup) -> list[Remedy]:
    """LoRA, or 4 bits as well where that is not enough."""
    if not trials.has_linear_layers():
        return []
    lora = setup if setup.inference else replace(setup, lora=setup.lora or _LORA_RANK)
    weights = trials.size(setup).largest["weights"]
    if (
        lora != setup
        and weights < trials.room
        and (found := _with_what_it_takes(trials, setup, lora))
    ):
        return _remedy(trials, setup, found)
    if setup.four_bit or setup.ranks > 1 or weights / 8 > trials.room:
        return []
    return _remedy(trials, setup, _with_what_it_takes(trials, setup, replace(lora, four_bit=True)))


def _sharded_estimate(trials: Trials, setup: Setup, ranks: int) -> float:
    sizing, share = trials.size(setup), setup.ranks / ranks
    at_peak, every = (
        sum(map(parts.__getitem__, _STATE)) for parts in (sizing.at_peak, sizing.largest)
    )
    gathered = _GATHERED_SHARE * sizing.largest["weights"] if setup.ranks == 1 else 0
    return gathered + max(sizing.reserved_bytes - at_peak * (1 - share), every * share)


def _more_ranks(trials: Trials, setup: Setup) -> list[Remedy]:
    """A power of two, with checkpointing where sharding alone would not do."""
    if not setup.can_be_sharded:
        return []
    doublings = [setup.ranks << n for n in range(1, _MOST_DOUBLINGS + 1)]
    for base in dict.fromkeys([setup, trials.checkpointed(setup)]):
        likely = [r for r in doublings if _sharded_estimate(trials, base, r) <= trials.room]
        for ranks in likely[:_TRIES_OF_RANKS]:
            if found := _remedy(trials, setup, replace(base, ranks=ranks)):
                return found
    return []


SEARCHES: tuple[Callable[[Trials, Setup], list[Remedy]], ...] = (
    _compiled,
    _more_ranks,
    _fewer_trained_weights,
    _same_training,
)
