"""What differs on a GPU. The first test needs none: it reads code in the form that one gets."""

import pytest

import planner

torch = pytest.importorskip("torch")

from planner.execution.pytorch.compile import workspaces  # noqa: E402
from planner.execution.pytorch.compile.repeating import build_program  # noqa: E402
from planner.pytorch_internals.compiler import Code, Compiled, fake_mode  # noqa: E402
from tests.support.compiling import Stack, rows  # noqa: E402
from tests.support.torch_memory import cuda_peak  # noqa: E402

FORWARD = '''
triton_poi_fused_0 = async_compile.triton('triton_poi_fused_0', """
def helper(out_ptr0, b): pass
@triton_heuristics.pointwise(inductor_meta={'mutated_arg_names': ['in_out_ptr0']})
def triton_poi_fused_0(in_out_ptr0, in_ptr0, out_ptr0, xnumel, XBLOCK : tl.constexpr): pass
""", device_str='cuda')

class Runner:
    def call(self, args):
        primals_1, primals_2, primals_3 = args
        args.clear()
        s0 = primals_1
        with torch.cuda._DeviceGuard(0):
            torch.cuda.set_device(0)
            primals_2 = copy_if_misaligned(primals_2)
            buf0 = empty_strided_cuda((s0, 64), (64, 1), torch.float32)
            extern_kernels.mm(primals_2, reinterpret_tensor(primals_3, (8, 64), (1, 8)), out=buf0)
            buf1 = reinterpret_tensor(buf0, (s0, 8, 8), (64, 8, 1), 0); del buf0  # reuse
            buf2 = empty_strided_cuda((s0 + 1, ), (1, ), torch.bool).as_strided((s0, ), (1, ))
            triton_poi_fused_0_xnumel = 64*s0
            stream0 = get_raw_stream(0)
            triton_poi_fused_0.run(buf1, primals_3, buf2, triton_poi_fused_0_xnumel, stream=stream0)
            buf3 = torch.ops.aten.max.dim(buf1, 2)
            buf4 = buf3[0]
            assert_size_stride(buf4, (s0, 8), (8, 1), 'torch.ops.aten.max.dim')
            del buf3
        return (buf4, )
'''


def test_the_code_that_inductor_writes_for_a_gpu_is_read_as_steps(monkeypatch):
    from torch._inductor.select_algorithm import extern_kernels

    monkeypatch.setattr(workspaces, "measure", lambda probes, device: [0] * len(probes))
    monkeypatch.setattr(extern_kernels, "mm", torch.mm, raising=False)
    device = torch.device("cuda:0")
    with fake_mode():
        args = [100, torch.empty(100, 8, device=device), torch.empty(64, 8, device=device)]
    names = {"torch": torch, "extern_kernels": extern_kernels}
    program = build_program(Compiled(Code(FORWARD, names, None, {})), args, device).recorded

    product, fused, largest, _ = program.forward
    assert [step.name for step in program.forward] == ["mm", "triton_poi_fused", "max", "return"]
    assert (program.gpu, product.flops) == (0, 2 * 100 * 8 * 64)
    assert list(fused.overwrites.values()) == list(product.makes)
    assert sorted(program.values[name].size for name in fused.makes) == [512, 100 * 64 * 4]
    assert set(fused.overwrites) < set(largest.reads)
    assert "get_raw_stream(0)" in fused.code  # so each run takes the stream that is current then
    assert "assert_size_stride" in largest.code


def gradients_and_peak(model, compiled, x):
    torch.manual_seed(1)
    held = torch.cuda.memory_allocated()
    highest = held + cuda_peak(lambda: compiled(x).backward())
    gradients = [weight.grad.cpu() for weight in model.parameters()]
    model.zero_grad()
    return gradients, highest


@pytest.mark.gpu
@pytest.mark.parametrize("link", [None, "1TB/s"])
def test_a_gpu_keeps_to_the_budget_on_any_stream(link):
    model, x = Stack(depth=8).cuda(), rows(2**18).cuda()
    plain = torch.compile(model)
    gradients_and_peak(model, plain, x)
    expected, plain_peak = gradients_and_peak(model, plain, x)
    planned = planner.compile(model, plain_peak * 6 // 10, link=link)
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for _ in range(2):  # a stream's first use also makes cuBLAS take a workspace
                gradients, highest = gradients_and_peak(model, planned, x)
                torch.testing.assert_close(gradients, expected)
            assert highest <= 1.02 * planned.budget_bytes
    assert bool(planned.plan.transfers) == bool(link)
