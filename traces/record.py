"""Record the traces in this folder: on CUDA where there is a GPU, and otherwise with fake tensors.

Without a GPU, a trace that was recorded on one is left as it is, unless it is named.
"""

import argparse
import gc
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import planner
from planner.core.cards import DEFAULT_CARD
from planner.core.units import format_bytes
from planner.recording.pytorch.fake.running import on_fake_gpu
from planner.recording.pytorch.script_tape import ScriptTape
from traces import networks

WARM_UP_STEPS = 2  # they make the optimizer's state and load the kernels
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.9, foreach=True)
ADAMW = partial(torch.optim.AdamW, lr=3e-4, foreach=True)


def images(batch: int, side: int, label_shape: tuple[int, ...] = ()) -> tuple[Tensor, Tensor]:
    return torch.randn(batch, 3, side, side), torch.randint(2, (batch, *label_shape))


def tokens(batch: int, length: int) -> tuple[Tensor, Tensor]:
    return torch.randint(10_000, (batch, length)), torch.randint(10_000, (batch * length,))


@dataclass(frozen=True)
class Workload:
    network: Callable[[], nn.Module]
    batch: Callable[[], tuple[Tensor, Tensor]]
    optimizer: Callable[..., torch.optim.Optimizer] | None = None  # None for inference


NETWORKS = {
    "alexnet-train": Workload(networks.alexnet, partial(images, 256, 224), SGD),
    "googlenet-infer": Workload(networks.googlenet, partial(images, 128, 224)),
    "googlenet-train": Workload(networks.googlenet, partial(images, 128, 224), SGD),
    "gpt-infer": Workload(networks.GPT, partial(tokens, 8, 1024)),
    "gpt-train": Workload(networks.GPT, partial(tokens, 8, 1024), ADAMW),
    "lstm-train": Workload(networks.UnrolledLSTM, partial(tokens, 256, 35), SGD),
    "resnet110-infer": Workload(networks.resnet, partial(images, 128, 32)),
    "resnet110-train": Workload(networks.resnet, partial(images, 128, 32), SGD),
    "unet-train": Workload(networks.UNet, partial(images, 16, 256, (256, 256)), ADAMW),
    "vgg-a-infer": Workload(networks.vgg_a, partial(images, 128, 224)),
    "vgg-a-train": Workload(networks.vgg_a, partial(images, 128, 224), SGD),
}
TRANSFORMERS = ("bert", "gpt2", "llama", "qwen-lora", "t5", "vit")
WORKLOADS = sorted([*NETWORKS, *(f"{name}-train" for name in TRANSFORMERS)])


def make_step(
    network: nn.Module, optimizer: torch.optim.Optimizer | None
) -> Callable[[Tensor, Tensor], Tensor]:
    def infer(inputs: Tensor, _: Tensor) -> Tensor:
        with torch.no_grad():
            return network(inputs)

    def train(inputs: Tensor, labels: Tensor) -> Tensor:
        optimizer.zero_grad()
        # A language model has a label for each token.
        logits = network(inputs) if inputs.is_floating_point() else network(inputs).flatten(0, 1)
        loss = functional.cross_entropy(logits, labels)
        del logits
        loss.backward()
        optimizer.step()
        return loss.detach()

    network.train(optimizer is not None)
    return train if optimizer else infer


def prepare(name: str, device: str) -> tuple[Callable[[], Tensor], Tensor]:
    """A step, and its first input."""
    if name not in NETWORKS:
        from traces.workloads import Training

        training = Training(name.removesuffix("-train"), device)
        return training.step, next(iter(training.batch.values()))
    workload = NETWORKS[name]
    torch.manual_seed(0)
    with torch.device(device):
        network, batch = workload.network(), workload.batch()
    step = make_step(network, workload.optimizer and workload.optimizer(network.parameters()))
    return partial(step, *batch), batch[0]


def record(name: str, device: str) -> planner.Trace:
    """`device` is cuda, cpu or fake."""
    if device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    tape = ScriptTape(name)
    with on_fake_gpu(DEFAULT_CARD, lambda _: None) if device == "fake" else nullcontext():
        step, inputs = prepare(name, "cpu" if device == "cpu" else "cuda")
        for _ in range(WARM_UP_STEPS):
            step()
        with tape:
            result = step()  # held past the tape's end, so that the trace keeps it
        del result
    return replace(
        tape.trace,
        source={**tape.trace.source, "input_shape": list(inputs.shape)},
        recorded_reserved_bytes=torch.cuda.max_memory_reserved() if device == "cuda" else None,
    )


def was_measured(path: Path) -> bool:
    return path.exists() and planner.load(path).source.get("costs") == "measured"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m traces.record", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="default: all")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent, metavar="DIR")
    best = "cuda" if torch.cuda.is_available() else "fake"
    parser.add_argument("--device", choices=["cuda", "cpu", "fake"], default=best)
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"unknown trace {min(unknown)!r}; choose from {', '.join(WORKLOADS)}")
    if options.device == "cuda" and best != "cuda":
        parser.error("PyTorch finds no GPU")
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.names or WORKLOADS:
        path = options.out / f"{name}.json"
        if options.device != "cuda" and not options.names and was_measured(path):
            continue
        planner.save(trace := record(name, options.device), path)
        peak = format_bytes(trace.live_bytes)
        print(f"{name}: {len(trace.ops)} operators, {peak} on {trace.source['device']}")


if __name__ == "__main__":
    main()
