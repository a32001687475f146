"""A capped allocator that has the bytes but no large enough gap, and sums that take new memory."""

import pytest

import planner

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402

from planner.training.runtime import compaction  # noqa: E402
from tests.support.budgets import least_for, within  # noqa: E402
from tests.support.compiling import CHEAP  # noqa: E402

pytestmark = pytest.mark.cuda
MIB = 2**20


def filled(mebibytes, value):
    return torch.full((mebibytes * MIB,), value, dtype=torch.uint8, device="cuda")


def scattered():
    """One segment of 60 MiB, in which three tensors of 2 MiB leave gaps of 18, and no room else."""
    torch.cuda.set_per_process_memory_fraction(61 * MIB / torch.cuda.mem_get_info()[1])
    compaction.cache_segment(60 * MIB, device := torch.device("cuda", 0))
    return device, [filled(size, at) for at, size in enumerate([18, 2] * 3)][1::2]


def test_a_gap_is_made_by_moving_the_fewest_tensors_with_their_values():
    device, kept = scattered()
    before, view = [tensor.data_ptr() for tensor in kept], kept[0][5:]
    with pytest.raises(torch.OutOfMemoryError):
        filled(30, 0)
    assert compaction.make_gap(device, kept, [30 * MIB], 60 * MIB)
    filled(30, 0)
    assert sum(t.data_ptr() != old for t, old in zip(kept, before, strict=True)) == 1
    assert [set(t.cpu().unique().tolist()) for t in (*kept, view)] == [{1}, {3}, {5}, {1}]


def test_no_gap_is_made_past_the_limit_or_with_tensors_of_others():
    device, kept = scattered()
    assert not compaction.make_gap(device, kept[2:], [30 * MIB], 60 * MIB)
    assert not compaction.make_gap(device, kept, [30 * MIB], 7 * MIB)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(4096, 64)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(5))

    def forward(self, tokens):
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x)
        return (x @ self.embedding.weight.T).square().mean()


def test_the_sum_of_a_tied_weights_gradients_takes_no_third_copy():
    model, tokens = Tied().cuda(), torch.arange(8)[None].cuda()
    model(tokens).backward()
    expected = model.embedding.weight.grad.cpu()
    with within(budget := int(3.75 * MIB), capped=False):  # the weight takes 1
        model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        planned = planner.compile(model, budget, **CHEAP)
        for _ in range(2):
            planned(tokens).backward()
            assert torch.equal(model.embedding.weight.grad.cpu(), expected)
            model.zero_grad()


class Forked(Tied):
    """Eager code reads the last block's result three times, and gives two edges one gradient."""

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x[:, 0].sum() + x[:, 1:].mean() + (x + x).mean()


def test_sums_around_eager_code_are_right_and_inside_the_least():
    model, x = Forked().cuda(), torch.randn(8, 128, 64).cuda()
    model(x).backward()
    expected = model.blocks[0][0].weight.grad.cpu()
    model.zero_grad()

    def steps(budget):
        planned = planner.compile(model, budget, **CHEAP)
        for _ in range(3):
            planned(x).backward()
            found = model.blocks[0][0].weight.grad.cpu()
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)
            model.zero_grad()

    with within(least := least_for(steps), capped=False):
        steps(least)


def test_an_error_in_the_backward_pass_leaves_no_gradient():
    model = Tied().cuda().blocks[0]
    result = planner.compile(model, 1, **CHEAP)(torch.randn(8, 64).cuda())
    with pytest.raises(planner.BudgetError):
        result.sum().backward()
    assert all(weight.grad is None for weight in model.parameters())
