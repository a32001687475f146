"""Triton's interpreter, with what it lacks for the kernels that Inductor writes."""

import dataclasses
from functools import cache

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language import core  # noqa: F401 (see `_sees_the_language`)
from triton.language.extra import libdevice
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.stand_in import twins

_MATH = "tanh rsqrt sqrt erf exp exp2 expm1 log log2 log1p pow sin cos floor ceil trunc isnan isinf"
_interpreted = cache(interpreter.InterpretedFunction)


def prepare(inductors_libdevice):
    patch_language = interpreter._patch_lang

    def patch_all_of_it(function):
        scope = patch_language(_sees_the_language)
        tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # Triton 3.6, NumPy 2.4
        return scope

    interpreter._patch_lang = patch_all_of_it
    interpreter.ReduceOps.generic_reduce = _reduce_in_halves
    triton.JITFunction.__call__ = _call_from_kernel
    for name in _MATH.split():
        for module in (libdevice, inductors_libdevice):
            setattr(module, name, _by_torch(name))


def run(function, grid, arguments):
    with torch._C._DisableTorchDispatch(), torch.no_grad(), np.errstate(all="ignore"):
        arguments = {name: _on_host(value) for name, value in arguments.items()}
        _interpreted(function).run(grid=grid, warmup=False, **arguments)


def _sees_the_language():
    """The interpreter patches those of Triton's modules that a function's globals hold."""


def _call_from_kernel(helper, *args, **kwargs):
    return _interpreted(helper.fn).rewrite()(*args, **kwargs)


def _on_host(value):
    if isinstance(value, TensorDescriptor):
        return dataclasses.replace(value, base=twins.on_host(value.base))
    return twins.on_host(value)


def _tensor_of(array, dtype):
    kind = dtype if array.shape in ((), (1,)) else tl.block_type(dtype, list(array.shape))
    return tl.tensor(interpreter.TensorHandle(np.atleast_1d(array), dtype), kind)


def _by_torch(name):
    def function(*operands):
        first = next(o for o in operands if isinstance(o, tl.tensor))
        operands = [
            torch.from_numpy(np.array(o.handle.data)) if isinstance(o, tl.tensor) else o
            for o in operands
        ]
        result = getattr(torch, name)(*operands).numpy()
        return _tensor_of(result, tl.int1 if result.dtype == bool else first.dtype)

    return function


def _reduce_in_halves(reduction, operands):
    """The interpreter would call the combining function once for each element."""
    axis, dtypes = reduction.axis, [operand.dtype for operand in operands]
    arrays = [operand.handle.data for operand in operands]
    arrays = [a.reshape(-1) if axis is None else np.moveaxis(a, axis, 0) for a in arrays]
    while half := len(arrays[0]) // 2:
        halves = [a[:half] for a in arrays] + [a[half:] for a in arrays]
        made = reduction.combine_fn(*map(_tensor_of, halves, dtypes * 2))
        made = made if isinstance(made, tuple) else [made]
        arrays = [np.broadcast_to(t.handle.data, halves[0].shape) for t in made]
    arrays = [np.moveaxis(a, 0, axis or 0) if reduction.keep_dims else a[0] for a in arrays]
    arrays = [np.ascontiguousarray(a) if np.ndim(a) else a for a in arrays]
    return list(map(reduction.to_tensor, arrays, dtypes))
