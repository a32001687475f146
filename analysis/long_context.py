"""How does memory grow with the length of a text? Run it on the stand-in, with launches dropped."""

import gc
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import planner
from analysis.pages import FOLDER, write_table
from planner.report.figure_files import saved_figure
from planner.report.render.figure_style import PALETTE, finish
from tests.gpu_run import contenders
from traces.workloads import RECIPES, Size, Training, decoder

LENGTHS = (8192, 16384, 32768, 65536)
WIDTH = decoder(4, 4096, 14336, 32, groups=8, words=128256) | {"max_position_embeddings": 2**17}
LINK, GIB = "25GB/s", 2**30


def peak_beyond_state(length: int, set_up: Callable[[Training], object]) -> int:
    gc.collect()
    torch.compiler.reset()
    RECIPES["long"] = replace(RECIPES["llama"], full=Size((1, length), WIDTH), lora_rank=32)
    training = Training("long", "cuda")
    state = sum(w.nbytes * (4 if w.requires_grad else 1) for w in training.model.parameters())
    set_up(training)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(2):
        training.step()
    return torch.cuda.max_memory_allocated() - state


def planned_in_its_least(training: Training) -> None:
    def planned(budget: int) -> None:
        # The weights stay on the device, as they do for the others.
        model, optimizer = training.model, training.optimizer
        training.forward = planner.compile(model, budget, optimizer=optimizer, link=LINK)

    try:
        planned(int(sum(weight.nbytes for weight in training.model.parameters()) * 1.4))
        training.step()
    except planner.BudgetError as error:
        least = error.least_bytes
        assert least
    else:
        return
    planned(least)


def main() -> None:
    ways = {
        "Checkpointing": partial(contenders.checkpointing, backend="inductor"),
        "Offloaded checkpoints, chunked loss": partial(contenders.offloading, backend="inductor"),
        "planner.compile": planned_in_its_least,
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
