"""Triton kernels as users write them, whose parameters' names say nothing true."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

ROWS, WIDTH = tl.constexpr(64), tl.constexpr(32)


@triton.jit
def _through_descriptors(source, target):
    place = [tl.program_id(0) * ROWS, 0]
    target.store(place, 2 * source.load(place))


@triton.jit
def _through_an_input(in_ptr0, in_ptr1):
    places = tl.program_id(0) * ROWS * WIDTH + tl.arange(0, ROWS * WIDTH)
    tl.store(in_ptr1 + places, 2 * tl.load(in_ptr0 + places))


class Doubling:
    """Scales its input by twice itself. The kernel writes into zeros, which could be made again."""

    def __init__(self, way):
        self.uses_descriptors = "descriptor" in way

    def __call__(self, x):
        source, target, grid = x.detach().cos(), torch.zeros_like(x), (len(x) // ROWS.value,)
        if self.uses_descriptors:
            block = [ROWS.value, WIDTH.value]
            _through_descriptors[grid](
                TensorDescriptor.from_tensor(source, block),
                TensorDescriptor.from_tensor(target, block),
            )
        else:
            _through_an_input[grid](source, target)
        return x * target
