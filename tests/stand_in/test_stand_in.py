"""The stand-in and its fixture."""

import ctypes
import os

import pytest

from tests.stand_in import runtime
from tests.stand_in.fixture import uses_real_gpu

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(uses_real_gpu(), reason="this tests the stand-in itself")
MiB = 2**20


def allocate_under_a_cap(size):
    before = torch.cuda.max_memory_allocated(), torch.cuda.get_per_process_memory_fraction()
    torch.cuda.set_per_process_memory_fraction(0.5)
    found = torch.empty(size, dtype=torch.uint8, device="cuda")[:8].tolist()
    torch.empty(size, dtype=torch.uint8, device="cuda")[:8] = 7
    return before, found, torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("dry", [False, True])
def test_each_call_starts_with_an_unused_device(on_stand_in, dry):
    for size in (64 * MiB, 512):
        assert on_stand_in(allocate_under_a_cap, size, dry=dry) == ((0, 1.0), [0] * 8, size)


def compare(left, right):
    assert left == right


def test_a_failure_comes_back_with_its_traceback_and_values(on_stand_in):
    with pytest.raises(AssertionError, match="1 == 2") as caught:
        on_stand_in(compare, 1, right=2, dry=True)
    assert "in compare" in str(caught.value.__cause__)
    with pytest.raises(torch.OutOfMemoryError):
        on_stand_in(torch.empty, 2**40, device="cuda", dry=True)


def read_a_device_pointer():
    ctypes.string_at(torch.ones(4, device="cuda").data_ptr(), 4)


def test_host_code_that_reads_the_device_crashes_only_its_own_call(on_stand_in, capsys):
    with pytest.raises(pytest.fail.Exception, match="SIGSEGV"):
        on_stand_in(read_a_device_pointer, dry=True)
    assert "read_a_device_pointer" in capsys.readouterr().out
    assert on_stand_in(os.getpid, dry=True) != os.getpid()


@pytest.mark.cuda
def test_compiled_and_eager_steps_give_the_cpus_gradients():
    from tests.stand_in.triton_kernels import wrappers

    layer = torch.nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
    x = torch.randn(2, 16, 32)
    expected = torch.autograd.grad(layer(x).sin().sum(), layer.parameters())
    for run in (layer.cuda(), torch.compile(layer, options={"fx_graph_cache": False})):
        found = torch.autograd.grad(run(x.cuda()).sin().sum(), layer.parameters())
        torch.testing.assert_close(found, expected, check_device=False, atol=1e-4, rtol=1e-4)
    assert "triton_per_fused" in wrappers[0]


@pytest.mark.cuda
def test_kernels_that_only_cuda_has_give_the_cpus_values():
    def outcome(device):
        torch.manual_seed(0)
        norms = torch.nn.Sequential(torch.nn.BatchNorm2d(4), torch.nn.RMSNorm(8)).to(device)
        x = torch.randn(2, 4, 8, 8).to(device).requires_grad_()
        return torch.autograd.grad(
            norms(x).sin().sum(), [x, *norms.parameters()]
        ), norms.state_dict()

    torch.testing.assert_close(outcome("cuda"), outcome("cpu"), check_device=False)


@pytest.mark.cuda
def test_a_generator_that_is_put_back_repeats_its_draws():
    state = torch.cuda.get_rng_state()
    first, second = (torch.rand(8, device="cuda") for _ in range(2))
    torch.cuda.set_rng_state(state)
    torch.rand(8, device="cuda", generator=torch.Generator("cuda"))
    assert torch.rand(8, device="cuda").tolist() == first.tolist() != second.tolist()


@pytest.mark.cuda(dry=True)
@pytest.mark.parametrize("length", [64, 2**21])
def test_what_a_dry_run_makes_of_floats_is_false_whatever_its_block_held(length):
    [torch.ones(min(length, 2**20), dtype=torch.bool, device="cuda") for _ in range(4)]
    x = torch.randn(length, device="cuda")
    assert not ((x < -2) | (x > 2)).any()


def wide_products():
    a, b = (torch.randn(8, 8, dtype=torch.bfloat16).cuda() for _ in range(2))
    total, wide = torch.ones(8, 8, device="cuda"), torch.float32
    found = [torch.mm(a, b, out_dtype=wide), torch.addmm(total, a, b, out_dtype=wide, alpha=2)]
    found.append(torch.addmm(total, a, b, out_dtype=wide, out=total))
    found.append(torch.bmm(a[None], b[None], out_dtype=wide)[0])
    return [t.cpu() for t in found], a.cpu().float() @ b.cpu().float()


def test_a_product_can_be_wider_than_its_operands(on_stand_in):
    found, product = on_stand_in(wide_products)
    torch.testing.assert_close(found, [product, 2 * product + 1, product + 1, product])
    found, _ = on_stand_in(wide_products, dry=True)
    assert {(t.dtype, t.shape) for t in found} == {(torch.float32, (8, 8))}


@pytest.mark.cuda(dry=True)
def test_host_memory_can_be_pinned_in_place():
    cudart, memory = torch.cuda.cudart(), torch.empty(3 * MiB, dtype=torch.uint8)
    assert int(cudart.cudaHostRegister(memory.data_ptr(), memory.nbytes, 0)) == 0
    assert memory[MiB:].is_pinned()
    assert runtime.pinned_bytes() == 3 * MiB
    assert int(cudart.cudaHostRegister(memory.data_ptr() + MiB, MiB, 0)) != 0
    assert int(cudart.cudaHostUnregister(memory.data_ptr())) == 0
    assert not memory.is_pinned()
