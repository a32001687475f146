"""Changes that make a run fit. Each is tried, so its figures are those of a recording."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from planner.diagnosis.fit.largest import largest_length
from planner.diagnosis.fit.models import lora_options
from planner.diagnosis.fit.setups import PRECISIONS, Setup
from planner.diagnosis.fit.sizing import EXPANDABLE, least_reserved
from planner.diagnosis.fit.trials import Trials

_LORA_RANK = 16
_STATE = ("weights", "gradients", "optimizer_state")
_MOST_DOUBLINGS = 8
_TRIES_OF_RANKS = 2
_GATHERED_SHARE = 0.1  # of the weights, roughly: the embeddings, the head and two blocks
_EXPANDABLE = "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"


@dataclass(frozen=True)
class Remedy:
    name: str
    peak_bytes: int
    reserved_bytes: int
    host_bytes: int
    largest_length: int | None
    time_overhead: float  # for each sample, against the run as it was asked for
    same_training: bool  # whether the same weights are trained on the same card
    code: str
    options: str | None  # those of `fit` that describe it, where there are any


def _changes(trials: Trials, old: Setup, new: Setup) -> Iterator[tuple[str, str, str]]:
    """For each: its name, the lines to paste, and the options of `fit`."""
    architecture = trials.architecture
    if new.four_bit != old.four_bit:
        weights, autocast = PRECISIONS[new.precision]
        code = (
            'nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
            f'bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype="{autocast or weights}")\n'
            f"model = transformers.{architecture.name}.from_pretrained(name, "
            f'dtype="{weights}", quantization_config=nf4)'
        )
        if new.inference:
            yield "4-bit weights", code, "--4bit"
        else:
            code += "  # and no prepare_model_for_kbit_training"
            yield "4-bit weights", code, f"--4bit --prepared-by {new.prepared_by}"
    if new.lora and not old.lora:
        options = lora_options(architecture.task, new)
        config = f"peft.LoraConfig({', '.join(f'{k}={v!r}' for k, v in options.items())})"
        code = f"model = peft.get_peft_model(model, {config}, autocast_adapter_dtype=False)"
        yield f"LoRA of rank {new.lora}", code, f"--lora {new.lora}"

    arguments = []  # of the trainer
    if new.ranks != old.ranks:
        arguments.append("fsdp=True")
        yield f"FSDP on {new.ranks} ranks", "", f"--ranks {new.ranks}"
    if new.offload != old.offload:
        # A trainer that turns checkpointing on does so again, with its own arguments.
        arguments.append('activation_checkpointing_kwargs={"offload": True}')
        code = "model.activation_checkpointing_enable(offload=True)"
        yield "offloaded checkpoints", code, "--offload"
    elif new.checkpointing != old.checkpointing:
        yield "checkpointing", "model.activation_checkpointing_enable()", "--checkpointing"
    if new.chunked_loss != old.chunked_loss:
        yield "chunked loss", "", "--chunked-loss"
    if new.batch != old.batch and new.inference:
        yield f"batch {new.batch}", f"batch_size = {new.batch}", f"--batch {new.batch}"
    elif new.batch != old.batch:
        arguments.append(f"per_device_train_batch_size={new.batch}")
        arguments.append(f"gradient_accumulation_steps={new.accumulate}")
        name = f"batch {new.batch}, accumulated {new.accumulate} times"
        yield name, "", f"--batch {new.batch} --accumulate {new.accumulate}"

    remark = f"  # start it with torchrun on {new.ranks} GPUs" * (new.ranks != old.ranks)
    if new.chunked_loss and (arguments or not old.chunked_loss):
        arguments.append(f"max_length={new.length}")  # or it would cut the texts short
        remark = remark or "  # for trl.SFTTrainer, which chunks the loss"
        yield "", f"args = trl.SFTConfig({', '.join(arguments)}){remark}", ""
    elif arguments:
        yield "", f"args = transformers.TrainingArguments({', '.join(arguments)}){remark}", ""


def _remedy(trials: Trials, old: Setup, new: Setup | None) -> list[Remedy]:
    if new is None or new == old or not trials.fits(new):
        return []
    columns = zip(*_changes(trials, old, new), strict=True)
    names, lines, options = (list(filter(None, column)) for column in columns)
    sizing = trials.size(new)
    return [
        Remedy(
            " + ".join(names),
            sizing.peak_bytes,
            sizing.reserved_bytes,
            sizing.host_bytes,
            largest_length(trials, new),
            sizing.sample_ns / trials.size(old).sample_ns - 1,
            (new.lora, new.four_bit, new.ranks) == (old.lora, old.four_bit, old.ranks),
            "\n".join(lines),
            " ".join(options),
        )
    ]


def _leaves_room(trials: Trials, setup: Setup) -> bool:
    """Whether there is any for activations."""
    return trials.state_bytes(setup) < trials.room


def _in_smaller_batches(trials: Trials, setup: Setup) -> Setup | None:
    """The largest that fits and divides the whole, so that the updates stay the same."""
    if not _leaves_room(trials, setup):
        return None
    # A share of the batch holds that share of the activations at least.
    sizing, whole = trials.size(setup), setup.batch * setup.accumulate
    fixed = sizing.at_peak["weights"] + sizing.at_peak["optimizer_state"]
    most = (trials.room - fixed) * setup.batch // max(sizing.peak_bytes - fixed, 1)
    for batch in (n for n in range(min(most, setup.batch - 1), 0, -1) if whole % n == 0):
        smaller = replace(setup, batch=batch, accumulate=1 if setup.inference else whole // batch)
        if trials.fits(smaller):
            return smaller
    return None


def _at_some_batch(trials: Trials, setup: Setup) -> Setup | None:
    return setup if trials.fits(setup) else _in_smaller_batches(trials, setup)


def _leanest(trials: Trials, setup: Setup) -> Setup:
    """Offloaded checkpoints and a chunked loss, as far as each applies."""
    setup = trials.checkpointed(setup)
    chunks = trials.architecture.is_decoder_only and not setup.inference and setup.ranks == 1
    return replace(setup, offload=setup.checkpointing, chunked_loss=chunks)


def _with_what_it_takes(trials: Trials, asked: Setup, setup: Setup) -> Setup | None:
    """`setup` has the activations of `asked`, more or less, which saves trying it in vain."""
    if trials.size(asked).largest["activations"] < trials.room and trials.fits(setup):
        return setup
    setup = trials.checkpointed(setup)
    if found := _at_some_batch(trials, setup):
        return found
    return _at_some_batch(trials, _leanest(trials, setup)) if _leaves_room(trials, setup) else None


def _without_checkpoints(trials: Trials, setup: Setup) -> list[Remedy]:
    (run, sizing, _), found = trials.trial(setup), []
    if run.fits(trials.machine, EXPANDABLE):
        reserved = least_reserved(run, EXPANDABLE, trials.room)
        figures = int(run.held().sum(axis=0).max()), reserved, sizing.host_bytes
        length = largest_length(trials, setup, EXPANDABLE)
        found.append(Remedy("expandable segments", *figures, length, 0, True, _EXPANDABLE, None))
    return found + _remedy(trials, setup, _in_smaller_batches(trials, setup))


def _with_checkpoints(trials: Trials, setup: Setup) -> list[Remedy]:
    checkpointed = trials.checkpointed(setup)
    if checkpointed == setup or not _leaves_room(trials, setup):
        return []
    return _remedy(trials, setup, _at_some_batch(trials, checkpointed))


def _with_chunked_loss(trials: Trials, setup: Setup) -> list[Remedy]:
    """What TRL does by default, where checkpointing alone is not enough."""
    on_card = replace(_leanest(trials, setup), offload=setup.offload)
    if not _leaves_room(trials, setup) or trials.fits(trials.checkpointed(setup)):
        return []
    return _remedy(trials, setup, on_card) if on_card.chunked_loss else []


def _with_offloading(trials: Trials, setup: Setup) -> list[Remedy]:
    leanest = _leanest(trials, setup)
    if leanest.offload == setup.offload or not _leaves_room(trials, setup):
        return []
    return _remedy(trials, setup, _at_some_batch(trials, leanest))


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
    is_quantized = setup.four_bit or trials.architecture.quantization
    if is_quantized or setup.ranks > 1 or weights / 8 > trials.room:
        return []
    narrow = replace(lora, four_bit=True, prepared_by="trl")
    return _remedy(trials, setup, _with_what_it_takes(trials, setup, narrow))


def _sharded_estimate(trials: Trials, setup: Setup, ranks: int) -> float:
    sizing, share = trials.size(setup), setup.ranks / ranks
    at_peak, every = sum(map(sizing.at_peak.__getitem__, _STATE)), trials.state_bytes(setup)
    gathered = _GATHERED_SHARE * sizing.largest["weights"] if setup.ranks == 1 else 0
    return gathered + max(sizing.reserved_bytes - at_peak * (1 - share), every * share)


def _more_ranks(trials: Trials, setup: Setup) -> list[Remedy]:
    """A power of two, with checkpointing where sharding alone would not do."""
    if not setup.can_be_sharded or trials.model.quantization(setup):
        return []
    doublings = [setup.ranks << n for n in range(1, _MOST_DOUBLINGS + 1)]
    for base in dict.fromkeys([setup, trials.checkpointed(setup)]):
        likely = [r for r in doublings if _sharded_estimate(trials, base, r) <= trials.room]
        for ranks in likely[:_TRIES_OF_RANKS]:
            if found := _remedy(trials, setup, replace(base, ranks=ranks)):
                return found
    return []


# Those that change the model for good come last, which saves a worker from building it again.
SEARCHES: tuple[Callable[[Trials, Setup], list[Remedy]], ...] = (
    _without_checkpoints,
    _with_checkpoints,
    _with_chunked_loss,
    _with_offloading,
    _more_ranks,
    _fewer_trained_weights,
)
