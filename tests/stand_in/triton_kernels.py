"""Replaces Triton's driver and its launches, Inductor's among them."""

import re
from functools import cache
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.stand_in import interpreter, log, runtime

wrappers = []  # the source of each graph that Inductor has compiled

_PROPERTIES = {
    "max_shared_mem": 232448,
    "multiprocessor_count": 132,
    "mem_clock_rate": 2619000,
    "mem_bus_width": 5120,
}
_DRIVER = SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", 90, 32),
    get_current_device=lambda: 0,
    get_current_stream=torch._C._cuda_getCurrentRawStream,
    get_active_torch_device=lambda: torch.device("cuda:0"),
    get_benchmarker=lambda: None,
    utils=SimpleNamespace(get_device_properties=lambda device: _PROPERTIES),
)


def replace_launches(dry):
    triton.runtime.driver.set_active(_DRIVER)  # Inductor asks for it on import
    from torch._inductor import config
    from torch._inductor.graph import GraphLowering
    from torch._inductor.runtime import triton_helpers, triton_heuristics

    config.compile_threads = 1
    config.shape_padding = False  # it is chosen by timing
    config.bundle_triton_into_fx_graph_cache = False
    GraphLowering.save_output_code = staticmethod(wrappers.append)
    triton_helpers.set_driver_to_gpu = lambda: None
    triton_heuristics.CachingAutotuner.precompile = lambda *args, **kwargs: None
    triton_heuristics.CachingAutotuner.run = _run_inductors
    triton.JITFunction.run = _run_plain
    if not dry:
        interpreter.prepare(triton_helpers.libdevice)


def _run_plain(kernel, *args, grid, warmup, **kwargs):
    arguments = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
    _note(kernel, arguments, None)
    if not runtime.is_dry():
        interpreter.run(kernel.fn, grid, arguments)


def _run_inductors(tuner, *args, stream, **kwargs):
    if runtime.is_dry() and not log.is_kept:
        return
    from torch._inductor.runtime.triton_heuristics import GridExpr

    config = _widened(tuner, tuner.configs[0])
    names = [name for name in tuner.fn.arg_names if name not in config.kwargs]
    constants = tuner.triton_meta.get("constants", {})
    extra = tuner.inductor_meta.get("extra_launcher_args", ())
    if len(names) + len(extra) > len(args):
        names = [name for name in names if name not in constants]
    arguments = dict(zip([*names, *extra], args, strict=False))
    _note(tuner.fn, arguments, stream)
    if not runtime.is_dry():
        grid = GridExpr.from_meta(tuner.inductor_meta, config).eval_slow(dict(arguments))
        interpreter.run(tuner.fn.fn, tuple(grid), constants | arguments | config.kwargs)


def _widened(tuner, config):
    """Fewer programs make the interpreter faster. Only some kernels can take wider blocks."""
    if tuner.custom_kernel or "XBLOCK" not in config.kwargs or "YBLOCK" in config.kwargs:
        return config
    hints = tuner.size_hints
    if "xmask = xindex < xnumel" in tuner.fn.src and "RSPLIT_SIZE" not in config.kwargs:
        width = 2**16 // min(max(hints.get("r0_", 1), 1), 2**12)
    elif tuner.inductor_meta.get("grid_type") == "Grid1D" and "r0_" not in hints:
        width = 4096
    else:
        return config
    return triton.Config(config.kwargs | {"XBLOCK": min(width, hints["x"])})


def _note(kernel, arguments, stream):
    if log.is_kept:
        tensors = {name: getattr(value, "base", value) for name, value in arguments.items()}
        written = [tensors[name] for name in tensors if _may_write(kernel.src, name)]
        log.note_kernel(kernel.fn.__name__, tensors.values(), written, stream)


@cache
def _may_write(source, name):
    """True of every parameter but those that Inductor calls inputs and never stores through."""
    is_stored = re.search(rf"tl\.(store|atomic_\w+)\(\s*{name}\b", source)
    return bool(is_stored) or not name.startswith(("in_ptr", "arg_"))
