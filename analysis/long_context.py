"""How does memory grow with the length of a text? Run it on the stand-in, with launches dropped."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from analysis.pages import FOLDER, write_table
from planner.report.figure_files import saved_figure
from planner.report.render.figure_style import PALETTE, finish
from tests.gpu_run import contenders
from traces.workloads import RECIPES, Size, Training, decoder

LENGTHS = (16384, 32768, 49152, 65536)
WIDTH = decoder(4, 4096, 14336, 32, groups=8, words=128256) | {"max_position_embeddings": 2**17}
LINK, GIB = "25GB/s", 2**30


def state_bytes(training: Training) -> int:
    return sum(w.nbytes * (4 if w.requires_grad else 1) for w in training.model.parameters())


def peak_beyond_state(length: int, set_up: Callable[[Training], object]) -> int:
    gc.collect()
    torch.compiler.reset()
    RECIPES["long"] = replace(RECIPES["llama"], full=Size((1, length), WIDTH), lora_rank=32)
    training = Training("long", "cuda")
    set_up(training)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        training.step()
    return torch.cuda.max_memory_allocated() - state_bytes(training)


def planned_in(vectors: int, training: Training) -> None:
    """With a budget of that many hidden vectors for each token."""
    tokens = training.batch["input_ids"].numel()
    budget = state_bytes(training) + vectors * tokens * 2 * WIDTH["hidden_size"]
    contenders.planned(budget, LINK, training, "inductor")


def main() -> None:
    ways = {
        "Checkpointing": partial(contenders.checkpointing, backend="inductor"),
        "Offloaded checkpoints, chunked loss": partial(contenders.offloading, backend="inductor"),
        "planner.compile": partial(planned_in, 10),
    }
    peaks = {name: [peak_beyond_state(n, way) for n in LENGTHS] for name, way in ways.items()}
    rows = [
        [f"{n:,}", *(f"{p[at] / GIB:.2f} GiB ({p[at] / n / 1024:.0f})" for p in peaks.values())]
        for at, n in enumerate(LENGTHS)
    ]
    write_table("long-context", ["Tokens", *ways], rows)
    with saved_figure(FOLDER / "long-context.png", (7.5, 4.5)) as figure:
        ax = figure.add_subplot()
        for color, (name, sizes) in zip(PALETTE, peaks.items(), strict=False):
            ax.plot(LENGTHS, [size / GIB for size in sizes], "o-", color=color, label=name)
        ax.set(xlabel="Tokens", ylim=0, xlim=0)
        finish(ax, "GiB beyond the weights and their state, on the stand-in")


if __name__ == "__main__":
    main()
