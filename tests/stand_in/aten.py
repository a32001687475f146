"""Replaces ATen's CUDA kernels, whose launches do nothing here."""

import itertools
import math
import warnings
from contextlib import contextmanager
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.stand_in import attention, log, runtime, twins
from tests.stand_in.normalization import CPU_FORMS

# These launch nothing that gives a value, so PyTorch's own kernels serve.
_OWN = """empty empty_strided resize_ set_ as_strided as_strided_ view _reshape_alias unfold
view_as_real view_as_complex is_set_to record_stream _local_scalar_dense _fused_sdp_choice is_pinned
_pin_memory _efficientzerotensor _flash_attention_forward _flash_attention_backward
_efficient_attention_forward _efficient_attention_backward"""
# These would call cuBLAS or cuDNN.
_LIBRARY = "mm addmm bmm baddbmm mv addmv dot _addmm_activation convolution convolution_backward"
# Masks, lengths and indices are made by these. Libraries branch on their values, even when dry.
_COUNTING = """arange copy fill zero cat add sub mul cumsum sum all any eq ne lt le gt ge max min
bitwise_and bitwise_or bitwise_not nonzero"""
OWN, LIBRARY, COUNTING = (set(names.split()) for names in (_OWN, _LIBRARY, _COUNTING))

_library = torch.library.Library("aten", "IMPL")
_left_alone = []


def replace_kernels(dry):
    for op in _cuda_operators():
        if kernel := _replacement(op, dry):
            _register(_library, op, kernel)
        else:
            _left_alone.append(op)


@contextmanager
def every_kernel_logged():
    """A dry run is faster if most kernels stay PyTorch's own, but those tell the log nothing."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for op in _left_alone:
            _register(library, op, _own_kernel(op))
        yield


def _cuda_operators():
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key(full_name, "CUDA")
        if space == "aten" and packet not in OWN and (has_kernel or name in {*LIBRARY, "copy_"}):
            yield getattr(getattr(torch.ops.aten, packet), overload or "default")


def _replacement(op, dry):
    name = op.overloadpacket.__name__.rstrip("_")
    if name.startswith("_scaled_dot_product"):
        return partial(_attention, op, None if "cudnn" in name else _own_kernel(op))
    if name in LIBRARY:
        return partial(_library_call, op)
    if name in CPU_FORMS and not op._schema.is_mutable and ("cudnn" in name or not dry):
        return partial(_by_cpu_form, op, CPU_FORMS[name])
    if name == "copy":
        return partial(_copy, _own_kernel(op))
    if not dry:
        return partial(twins.run_on_cpu, op)
    return partial(_counting, op, _own_kernel(op)) if name in COUNTING else None


def _own_kernel(op):
    kernel = torch.library.get_kernel(op, "CUDA")
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
    return lambda *args, **kwargs: kernel.call_boxed(
        keys, *twins.with_numbers_wrapped(op, args), **kwargs
    )


def _register(library, op, kernel):
    def run(*args, **kwargs):
        with (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
            torch._C._DisableAutocast(),
            torch._C._AutoDispatchBelowADInplaceOrView(),
            torch.no_grad(),
        ):
            results = kernel(*args, **kwargs)
            if log.is_kept and not (op is torch.ops.aten.copy_.default and _crosses(*args[:2])):
                _note(op, args, kwargs, results)
            return results

    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(run.__code__, frames._FrameExecStrategy(skip, skip))
    with warnings.catch_warnings(action="ignore"):
        library.impl(op, run, "CUDA", allow_override=True)


def _note(op, args, kwargs, results):
    given = twins.by_name(op, args, kwargs)
    written = [
        given[f.name] for f in op._schema.arguments if f.alias_info and f.alias_info.is_write
    ]
    made = None if op.is_view else results
    log.note_kernel(op.name(), tree_leaves(given), tree_leaves((written, made)))


def _is_small_and_integral(args, kwargs):
    tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
    if not tensors or any(t.is_floating_point() for t in tensors):
        return False
    sides = itertools.zip_longest(*(reversed(t.shape) for t in tensors), fillvalue=1)
    return math.prod(map(max, sides)) <= 2**20


def _counting(op, own, *args, **kwargs):
    if _is_small_and_integral(args, kwargs):
        return twins.run_on_cpu(op, *args, **kwargs)
    results = own(*args, **kwargs)
    # Stale bytes could keep a loop such as `while (x > 2).any()` going for ever.
    if not op._schema.is_mutable and _is_small_and_integral(results, {}):
        tree_map_only(torch.Tensor, lambda result: twins.on_host(result).zero_(), results)
    return results


def _crosses(target, source):
    return isinstance(source, torch.Tensor) and target.is_cuda != source.is_cuda


def _copy(own, target, source, non_blocking=False):
    """PyTorch's own code copies to and from the host, so that its waits and events are logged."""
    if _crosses(target, source):
        own(target, source, non_blocking)
    if not runtime.is_dry() or _is_small_and_integral((target, source), {}):
        twins.on_host(target).copy_(twins.on_host(source))
    return target


def _attention(op, own, *args, **kwargs):
    results = own(*args, **kwargs) if own else twins.empty_results(op, args, kwargs)
    if not runtime.is_dry():
        attention.compute(op, args, kwargs, results)
    return results


def _by_cpu_form(op, form, *args):
    results = twins.empty_results(op, args, {})
    if not runtime.is_dry():
        twins.fill(results, form(*tree_map(twins.on_host, args)))
    return results


def _library_call(op, *args, **kwargs):
    function = partial(_with_out_dtype, op) if op._overloadname.startswith("dtype") else op
    if not op._schema.is_mutable:
        results = twins.empty_results(function, args, kwargs)
    elif function is op and not runtime.is_dry():
        return twins.run_on_cpu(op, *args, **kwargs)
    else:
        results = kwargs.get("out", args[0])
    if not runtime.is_dry():
        twins.fill(results, function(*tree_map(twins.on_host, args), **kwargs))
    return results


def _with_out_dtype(op, *args, out=None, **kwargs):
    """A CPU has no product whose result is wider than its operands."""
    *operands, dtype = args
    operands = tree_map_only(torch.Tensor, lambda tensor: tensor.to(dtype), operands)
    return op.overloadpacket.default(*operands, **kwargs)
