"""The values of the fused attention kernels, forward and backward, by the textbook formula."""

import math

import torch
from torch.utils._pytree import tree_map

from tests.stand_in import twins


def compute(op, args, kwargs, results):
    """Fills the results that the operator's own host code has allocated."""
    given = tree_map(twins.on_host, twins.by_name(op, args, kwargs))
    is_forward = "backward" not in op.name()
    q, k, v = (given[name].float() for name in ("query", "key", "value"))
    groups, scale = q.shape[1] // k.shape[1], given["scale"] or q.shape[-1] ** -0.5
    k, v = k.repeat_interleave(groups, 1), v.repeat_interleave(groups, 1)

    scores = q @ k.mT * scale
    if given.get("attn_bias") is not None:
        scores += given["attn_bias"]
    if given["is_causal"]:
        scores.masked_fill_(~scores.new_ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    weights, kept = scores.softmax(-1).nan_to_num(), 1.0

    if rate := given["dropout_p"]:
        seed = results[2 if "efficient" in op.name() else 6] if is_forward else given["philox_seed"]
        seed = twins.on_host(seed).view(torch.int64).view(-1)
        if is_forward:
            seed[0] = twins.next_seed()
        generator = torch.Generator().manual_seed(int(seed[0]))
        kept = (torch.rand(scores.shape, generator=generator) > rate) / (1 - rate)

    if is_forward:
        twins.fill(results, [(weights * kept) @ v])
        return
    gradient = twins.on_host(args[0]).float()
    of_weights = gradient @ v.mT * kept
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
    of_k, of_v = (
        repeated.unflatten(1, (-1, groups)).sum(2)
        for repeated in (of_scores.mT @ q * scale, (weights * kept).mT @ gradient)
    )
    twins.fill(results, [of_scores @ k * scale, of_k, of_v, of_scores])
