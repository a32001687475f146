"""Finding out whether CuPy has a GPU."""

import ctypes
import sys
from functools import cache
from types import ModuleType

from planner.core.errors import InputError, import_extra


def import_cupy() -> ModuleType:
    return import_extra("cupy", "cuda13")


@cache
def why_no_gpu() -> str | None:
    """None where CuPy can run kernels."""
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
