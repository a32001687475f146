import pytest
import torch

from planner.core import costs
from planner.core.cards import CARDS, nearest_card
from planner.recording.pytorch.estimates import operator_costs

GIB = 2**30
aten = torch.ops.aten


def costs_of(function, *args, card="h100"):
    return operator_costs(function, args, {}, function(*args), CARDS[card])


def halves(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device="meta")


def test_imported_costs_stay_as_saved_plans_know_them():
    assert costs.imported_operator_ns(10**9, 0) == 13_000
    assert costs.imported_operator_ns(10**9, 10**8) == 53_000


@pytest.mark.parametrize("card", ["h100", "rtx4090"])
def test_an_operator_costs_what_a_generated_kernel_for_it_does(card):
    a, b = halves(4096, 4096), halves(4096, 4096)
    sum_ns = costs.fused_kernel_ns(3 * a.nbytes, 0, CARDS[card])
    product_ns = costs.fused_kernel_ns(3 * a.nbytes, 2 * 4096**3, CARDS[card])
    assert costs_of(aten.add.Tensor, a, b, card=card) == (sum_ns, 0)
    assert costs_of(aten.mm.default, a, b, card=card) == (product_ns, 0)
    assert product_ns > 4 * sum_ns


def test_a_product_costs_the_same_with_out():
    a, b, out = halves(4096, 512), halves(512, 8192), halves(4096, 8192)
    with_out = operator_costs(aten.mm.out, (a, b), {"out": out}, out, CARDS["h100"])
    assert with_out == costs_of(aten.mm.default, a, b)


def test_a_view_is_free_and_a_strided_softmax_copies_its_input():
    a = halves(64, 32)
    assert costs_of(aten.t.default, a) == (0, 0)
    assert costs_of(aten._softmax.default, a.t(), 1, False)[1] == a.nbytes


@pytest.mark.parametrize(
    ("name", "capability", "gib", "like"),
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 79, "h100"),
        ("NVIDIA RTX A5000", (8, 6), 24, "rtx3090"),
        ("NVIDIA RTX 6000 Ada Generation", (8, 9), 48, "l40s"),
        ("", (99, 0), 1, "rtx5090"),
    ],
)
def test_every_device_has_a_nearest_card(name, capability, gib, like):
    card = nearest_card(name, capability, gib * GIB)
    assert (card.name, card.memory_bytes, card.capability) == (like, gib * GIB, capability)


def test_links_follow_the_generation():
    speeds = [CARDS[name].link_bytes_per_second / 1e9 for name in ("t4", "rtx4090", "h100")]
    assert speeds == [12.5, 25, 50]
