"""Records memory snapshots of small workloads on a GPU or its stand-in.

    python -m tests.support.cuda_workloads FOLDER [WORKLOAD[@LIMIT_MIB] ...]

writes FOLDER/WORKLOAD.pickle under the settings in PYTORCH_CUDA_ALLOC_CONF. `record` takes the
settings as an argument.
"""

import contextlib
import gc
import pickle
import random
import sys
import traceback
from pathlib import Path

MiB = 2**20


def sizes(seed, largest=160 * MiB):
    """Evenly spread in magnitude, with repeats so that there are ties."""
    draw = random.Random(seed)
    favourites = [4096, MiB, MiB + 1, 3 * MiB, 10 * MiB, 20 * MiB, 48 * MiB]
    while True:
        spread = int(largest ** draw.uniform(0.3 if draw.random() < 0.3 else 0.72, 1))
        yield draw.choice(favourites) if draw.random() < 0.3 else spread


def churning(allocate, steps=700, seed=1):
    """Allocates and frees at random, in waves. Yields the live arrays after each step."""
    draw, size, live = random.Random(seed), sizes(seed), []
    for step in range(steps):
        if live and draw.random() < len(live) / (40 if step // 100 % 2 else 120):
            live.pop(draw.randrange(len(live)))
        else:
            live.append(allocate(next(size)))
        yield live


def _empty(size):
    import torch

    return torch.empty(size, dtype=torch.uint8, device="cuda")


def churn(torch):
    return list(churning(_empty))[-1]


def emptied(torch):
    for step, _live in enumerate(churning(_empty, seed=2)):
        if step % 90 == 89:
            torch.cuda.empty_cache()


def squeezed(torch):
    """Goes on after each failed request."""

    def attempt(size):
        with contextlib.suppress(torch.OutOfMemoryError):
            return _empty(size)

    return list(churning(attempt, steps=1000, seed=3))[-1]


def streams(torch):
    """Blocks are used on other streams, which are kept busy so that their frees wait."""
    draw, lanes = random.Random(4), [torch.cuda.Stream() for _ in range(10)]

    def allocate(size):
        with torch.cuda.stream(draw.choice(lanes)):
            tensor = _empty(size // 4 + 1)
        if draw.random() < 0.4:
            with torch.cuda.stream(other := draw.choice(lanes)):
                torch.cuda._sleep(1_000_000)
            tensor.record_stream(other)
        return tensor

    for step, _live in enumerate(churning(allocate, seed=4)):
        if step == 450:
            torch.cuda.empty_cache()


def pools(torch):
    draw, private = random.Random(5), [torch.cuda.MemPool() for _ in range(2)]

    def allocate(size):
        pool = draw.choice([None, *private])
        with torch.cuda.use_mem_pool(pool) if pool else contextlib.nullcontext():
            return _empty(size // 2 + 1)

    for step, _live in enumerate(churning(allocate, steps=400, seed=5)):
        if step == 250:
            torch.cuda.empty_cache()
    return private, _live


def graphs(torch):
    """Captures three graphs, two of which share a pool, and drops the other.

    That one has its own stream, since older snapshots do not name the pool of a released segment.
    """
    kept = []
    for number in range(3):
        graph = torch.cuda.CUDAGraph()
        pool = kept[0][0].pool() if number == 1 else None
        with torch.cuda.graph(graph, pool, torch.cuda.Stream() if number == 2 else None):
            live = list(churning(lambda size: _empty(size // 2 + 1).zero_(), 120, number))[-1]
        graph.replay()
        kept.append((graph, live))
    del graph, live, kept[2]
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return kept, churn(torch)


def _train(torch, lengths, leak):
    nn, width = torch.nn, 512
    embed = nn.Embedding(8000, width).cuda()
    layer = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
    layer, head = layer.cuda(), nn.Linear(width, 8000).cuda()
    optimizer = torch.optim.AdamW(nn.ModuleList([embed, layer, head]).parameters())
    log = []
    for length in lengths:
        tokens = torch.zeros(16, length, dtype=torch.long, device="cuda")
        hidden = embed(tokens)
        for _ in range(3):
            hidden = hidden + layer(hidden)
        logits = head(hidden)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if leak:
            log.append(hidden.detach().mean(1).repeat(128, 1))


def training(torch):
    """Batches of uneven length, as in fine-tuning a language model."""
    _train(torch, [200, 310, 260, 420, 380, 500, 450, 560], leak=False)


def leaking(torch):
    _train(torch, [256] * 6, leak=True)


def late(torch):
    """A recording that starts mid-run."""
    torch.cuda.memory._record_memory_history(None)
    for step, _live in enumerate(churning(_empty, steps=900, seed=6)):
        if step in (330, 700):
            torch.cuda.empty_cache()
        if step == 400:
            _start_recording(torch)


WORKLOADS = (churn, emptied, squeezed, streams, pools, graphs, training, leaking, late)


def _start_recording(torch):
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=100_000)


def _record_one(torch, workload, limit_mib, path):
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction(
        (limit_mib * MiB + 512) / total if limit_mib else 1.0
    )
    _start_recording(torch)
    try:
        _held = workload(torch)
        snapshot = torch.cuda.memory._snapshot()
    except torch.OutOfMemoryError:
        snapshot = torch.cuda.memory._snapshot()
    path.write_bytes(pickle.dumps(snapshot))


def main(folder, names):
    import torch

    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        workload, _, limit = name.partition("@")
        [function] = [each for each in WORKLOADS if each.__name__ == workload]
        try:
            _record_one(torch, function, int(limit or 0), Path(folder, f"{name}.pickle"))
        except Exception:  # the others are still worth recording
            traceback.print_exc()
        torch.cuda.memory._record_memory_history(None)
        gc.collect()
        torch.cuda.synchronize()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()


def record(folder, settings, names):
    """For a process that has not used the device yet."""
    import torch

    torch._C._accelerator_setAllocatorSettings(settings)
    main(folder, names)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
