"""One of two processes that train a planned model together: MEETING_FILE RANK."""

import sys

import pytest
import torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import planner
from tests.support.compiling import CHEAP, Stack, assert_keeps_to, rows, run

meeting, rank = sys.argv[1], int(sys.argv[2])
distributed.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=2)
batches, budget = [rows(1024), rows(900)], 3 * 2**20

distributed._DEFAULT_FIRST_BUCKET_BYTES = 1024
reference = Stack(dropout=0)
gradients = [run(reference, reference, batch).numbers[1:] for batch in batches]
expected = [(one + other) / 2 for one, other in zip(*gradients, strict=True)]

for arrange in (
    # Small buckets make Dynamo cut the graph, as it does a large model's.
    lambda m: DistributedDataParallel(planner.compile(m, budget, **CHEAP), bucket_cap_mb=0.05),
    lambda m: planner.compile(DistributedDataParallel(m), budget, **CHEAP),
):
    torch.compiler.reset()
    model = Stack(dropout=0)
    parallel = arrange(model)
    for step in range(4):
        measured = run(model, parallel, batches[rank])
        torch.testing.assert_close(measured.numbers[1:], expected)
        if step != 1:  # there DDP makes its buckets anew
            assert_keeps_to(budget, measured)

with pytest.raises(planner.InputError, match="FSDP2"):
    planner.compile(fully_shard(Stack()), budget, **CHEAP)(batches[rank])
distributed.destroy_process_group()
