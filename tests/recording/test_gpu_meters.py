"""The tape's measurements on a GPU, and their arithmetic against a scripted allocator."""

from unittest.mock import patch

import pytest
import torch

import planner
from planner.core.cards import CARDS
from planner.core.records import buffer_records
from planner.pytorch_internals import dispatch, fake
from planner.recording.pytorch import meters
from planner.recording.pytorch.fake.running import on_fake_gpu
from traces.workloads import RECIPES, Training


def test_workspace_unseen_memory_and_event_overhead_are_taken_from_the_readings():
    # Before and after each of two operators. Something unseen holds 5,000 bytes.
    counts = [(0, 9096, 9096), (700, 13192, 13892), (700, 13192, 13892), (9700, 13196, 13996)]
    readings = iter(dict(zip(("freed", "current", "peak"), c, strict=True)) for c in counts)
    with on_fake_gpu(CARDS["h100"], print):
        x = torch.ones(1024, device="cuda")
        with (
            patch.object(fake, "is_standing_in", bool),
            patch.object(dispatch, "spin_gpu", int),
            patch.object(meters, "_event_overhead_ns", lambda _: 5000),
            patch.object(
                torch.cuda,
                "memory_stats_as_nested_dict",
                lambda _: {"allocated_bytes": {"all": next(readings)}},
            ),
            planner.Tape() as tape,
        ):
            x.sin().sum()
        trace = tape.trace
    buffers = buffer_records(trace.buffers)
    assert [b.size for b in buffers if b.kind == "workspace"] == [700, 800]
    assert [b.size for b in buffers if b.kind == "unknown"] == [5000]
    assert (trace.live_bytes, trace.source["timing"]) == (13996, "kernels")
    assert trace.ops.cost.tolist() == [1_000_000 - 5000] * 2


@pytest.mark.cuda(dry=True)
@pytest.mark.parametrize("name", RECIPES)
def test_the_peak_is_that_of_an_unwatched_step(name):
    job = Training(name, "cuda")
    job.step()
    torch.cuda.reset_peak_memory_stats()
    job.step()
    peak = torch.cuda.max_memory_allocated()
    with planner.Tape() as tape:
        job.step()
    assert tape.trace.live_bytes == pytest.approx(peak, rel=0.005)
    assert torch.cuda.max_memory_allocated() >= peak
