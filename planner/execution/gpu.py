"""Finding out whether CuPy has a GPU."""

import ctypes
import importlib
import sys
from functools import cache
from types import ModuleType

from planner.core.errors import InputError, import_extra


def import_cupy() -> ModuleType:
    return import_extra("cupy", "cuda13")


@cache
def why_no_gpu() -> str | None:
    """None where CuPy has a device."""
    try:  # asked first because importing CuPy takes longer than planning a small trace
        ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "no GPU was found: the NVIDIA driver is not installed"
    try:
        if import_cupy().cuda.runtime.getDeviceCount() == 0:
            return "no GPU was found"
    except InputError as error:
        return f"{error} (or '.[cuda12]' for a CUDA 12 driver)"
    except (ImportError, RuntimeError) as error:
        return f"no GPU was found: CuPy reports {error}"
    return None


@cache
def why_no_kernels() -> str | None:
    """None where CuPy can also compile a kernel of ours, which takes NVRTC beside the driver."""
    if reason := why_no_gpu():
        return reason
    try:
        importlib.import_module("cupy_backends.cuda.libs.nvrtc").getVersion()
    except (ImportError, OSError, RuntimeError):
        cuda = import_cupy().cuda.runtime.runtimeGetVersion() // 1000
        return (
            "the NVIDIA driver is installed, but NVRTC, which compiles kernels, is not: "
            f"run pip install 'cupy-cuda{cuda}x[ctk]', as planner's extra cuda{cuda} does"
        )
    return None
