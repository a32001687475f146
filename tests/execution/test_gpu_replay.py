"""What can be known of the GPU path without a GPU."""

import ctypes
import subprocess
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from planner._native import replayer
from planner.execution.replay import gpu_replay
from planner.execution.replay.gpu_replay import Program
from tests.support import generated, plans, reordering
from tests.support.lazy_cuda import LazyCuda
from tests.support.plans import edited, lay_out
from tests.support.traces import GiB, spans

# Enough of CUDA for a C++ compiler to run the kernel one thread at a time.
PRELUDE = """
#define __global__
struct { unsigned x; } blockIdx, blockDim, threadIdx;
typedef unsigned long long U;
void atomicAdd(U* to, U value) { *to += value; }
void atomicMin(U* to, U value) { if (value < *to) *to = value; }
"""
LAUNCHER = """
extern "C" void launch(unsigned blocks, unsigned threads, unsigned char* arena,
                       replay::Command* commands, U* chunks, Outcome* outcome, U a, U b, U c) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
      run_commands(arena, commands, chunks, outcome, a, b, c);
}
"""


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    library = tmp_path_factory.mktemp("kernel") / "kernel.so"
    command = ["c++", "-O1", "-shared", "-fPIC", "-x", "c++", "-", "-o", library]
    subprocess.run(
        command, input=PRELUDE + gpu_replay.kernel_source() + LAUNCHER, text=True, check=True
    )
    launch = ctypes.CDLL(str(library)).launch

    def run(trace, plan, compact, eager_copies=False):
        failure, fields = replayer.program(trace, plan, compact)
        assert failure is None
        program = Program(fields)
        arena = np.zeros(program.arena_bytes + 8, np.uint8)
        outcome = np.array([0, gpu_replay.NO_FAILURE], np.uint64)
        arrays = arena, program.fields, program.first_chunk, outcome
        pointers = [ctypes.c_void_p(array.ctypes.data) for array in arrays]
        cuda = LazyCuda(eager_copies)
        link = gpu_replay.Link(cuda, program, arena.ctypes.data)

        def enqueue(blocks, scalars):
            assert {type(scalar) for scalar in scalars} == {np.uint64}
            arguments = *pointers, *map(ctypes.c_uint64, scalars)
            cuda.compute.queue.append(partial(launch, blocks, gpu_replay.THREADS, *arguments))

        program.run(enqueue, link)
        cuda.compute.synchronize()
        link.drain()
        assert not arena[program.arena_bytes :].any()
        return program.failure(int(outcome[1]))

    return run


@pytest.mark.parametrize("architecture", ["sm_75", "sm_90"])
def test_the_kernel_compiles_with_nvrtc(architecture):
    nvrtc = pytest.importorskip("cupy_backends.cuda.libs.nvrtc")
    program = nvrtc.createProgram(gpu_replay.kernel_source(), "replay.cu", [], [])
    nvrtc.compileProgram(program, [f"--gpu-architecture={architecture}"])
    assert nvrtc.getProgramLog(program).strip("\0") == ""
    assert b"run_commands" in nvrtc.getCUBIN(program)


@given(generated.traces(), st.booleans(), st.data())
def test_the_kernel_finds_what_the_host_finds(emulate, trace, compact, data):
    plan = lay_out(trace, alignment=1)
    assert emulate(trace, plan, compact) is None
    damaged = data.draw(plans.overlapping_by_a_byte(trace, plan))
    assert emulate(trace, damaged, compact) == replayer.run_on_host(trace, damaged, compact)


def test_chunks_reach_the_last_byte_of_a_large_buffer(emulate):
    size = 5 * 8 * gpu_replay.CHUNK_WORDS + 3
    trace = spans((7, 0, 3), (size, 0, 3), (size, 1, 2))
    plan = lay_out(trace)
    assert emulate(trace, plan, False) is None
    assert emulate(trace, edited(plan, "offset", 2, plan.offset[2] - 2), False) == (
        "wrong-bytes",
        1,
        3,
    )


def test_kernel_arguments_hold_addresses_past_32_bits():
    trace = spans(*[(3 * GiB, 0, 1)] * 3)
    program = Program(replayer.program(trace, lay_out(trace), False)[1])
    assert program.commands["address"].tolist() == [0, 3 * GiB, 6 * GiB] * 2
    assert program.arena_bytes == 9_663_676_416
    blocks = []
    program.run(lambda count, _: blocks.append(count), None)
    assert blocks == [9 * GiB // (8 * gpu_replay.CHUNK_WORDS)] * 2


@pytest.mark.parametrize("weights", [0, 3])
@pytest.mark.parametrize("eager_copies", [False, True])
def test_copies_on_their_own_streams_wait_for_the_right_events(emulate, eager_copies, weights):
    checked = 0
    for trace, plan in reordering.valid_plans(range(150), weights):
        assert emulate(trace, plan, False, eager_copies) is None
        checked += len(plan.transfers)
    assert checked > 100
