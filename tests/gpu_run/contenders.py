"""The ways to train a workload in less memory, each set up as its users would."""

from functools import partial
from types import SimpleNamespace

import torch
import torch._dynamo.config
import torch._functorch.config
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import planner
from traces.workloads import next_tokens

LOSS_CHUNKS = 8


def plain(training, backend):
    if training.recipe.batch is next_tokens:  # or GPT-2 logs a warning, which breaks the graph
        training.model.loss_type = "ForCausalLM"
    training.forward = torch.compile(training.model, backend=backend)


def checkpointing(training, backend):
    # Without this, a side effect in the blocks of `transformers` would leave them uncompiled.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    training.checkpoint_blocks()
    plain(training, backend)


def activation_budget(share, training, backend):
    torch._functorch.config.activation_memory_budget = share
    plain(training, backend)


def offloading(training, backend):
    """Checkpoints on the host, as `transformers` keeps them, and a chunked loss, as in TRL.

    Hooks for saved tensors cannot be traced, so each block is compiled by itself.
    """
    torch.compiler.config.recompile_limit = 64
    for module in training.model.modules():
        if type(module).__name__ == training.recipe.block:
            block = torch.compile(module.forward, backend=backend, dynamic=False)
            module.forward = partial(_offloaded, block)
    if training.recipe.batch is next_tokens:
        chunk_loss = torch.compile(_chunk_loss, backend=backend)
        training.forward = partial(_with_chunked_loss, training.model, chunk_loss)


def _send(tensor):
    """As `save_on_cpu` does, but a picture keeps its layout, and so its block's compiled code."""
    return tensor.device, torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor)


def _fetch(sent):
    device, tensor = sent
    return tensor.to(device, non_blocking=True)


def _offloaded(block, *args, **kwargs):
    with saved_tensors_hooks(_send, _fetch):
        return checkpoint(block, *args, use_reentrant=False, **kwargs)


def _chunk_loss(head, hidden, targets):
    return functional.cross_entropy(head(hidden).float(), targets, reduction="sum")


def _with_chunked_loss(model, chunk_loss, input_ids, labels):
    hidden = model.base_model(input_ids=input_ids).last_hidden_state.flatten(0, 1)
    targets = functional.pad(labels[:, 1:], (0, 1), value=-100).flatten()
    loss_of = partial(checkpoint, chunk_loss, model.get_output_embeddings(), use_reentrant=False)
    total = sum(map(loss_of, hidden.chunk(LOSS_CHUNKS), targets.chunk(LOSS_CHUNKS)))
    return SimpleNamespace(loss=total / labels[:, 1:].numel())


def planned(budget, link, training, backend):
    training.forward = planner.compile(
        training.model, budget, optimizer=training.optimizer, link=link, backend=backend
    )


RIVALS = {
    "torch.compile": plain,
    "checkpointing": checkpointing,
    "offloading": offloading,
    **{f"activation-budget-{share}": partial(activation_budget, share) for share in (0.5, 0.2, 0)},
}
