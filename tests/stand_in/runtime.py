"""Builds and loads the library that answers the CUDA runtime's calls. This imports no PyTorch."""

import ctypes
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
FOLDER = ROOT / "build/stand_in"
_SOURCES = sorted(HERE.glob("native/*pp"))

library = None  # until `load`


def is_loaded():
    return library is not None


def is_dry():
    return bool(library.stand_in_is_dry())


def pinned_bytes():
    """All that is pinned now, by PyTorch's allocator or by cudaHostRegister."""
    return library.stand_in_pinned_bytes()


def _header_folders():
    torch = importlib.util.find_spec("torch")
    packages = Path(torch.origin).parents[1] if torch else HERE
    return [packages / "nvidia/cu13/include", packages / "triton/backends/nvidia/include"]


def why_unavailable():
    if sys.platform != "linux" or not all(folder.is_dir() for folder in _header_folders()):
        return "the CUDA stand-in needs Linux and a CUDA 13 build of PyTorch, with its Triton"
    return None if shutil.which("c++") else "the CUDA stand-in needs a C++ compiler"


def _built(soname, sources):
    """Under the real library's name, it is also what PyTorch finds when it opens that."""
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, _SOURCES))).hexdigest()
    path = FOLDER / f"{digest[:12]}-{soname}"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        command = ["c++", "-std=c++20", "-Wall", "-shared", "-fPIC", "-o", unfinished]
        command += [f"-isystem{folder}" for folder in _header_folders()]
        subprocess.run([*command, *sources, f"-Wl,-soname,{soname}"], check=True)
        unfinished.replace(path)
    return path


def load(dry):
    global library
    management = HERE / "native/management.cpp"
    others = [path for path in _SOURCES if path.suffix == ".cpp" and path != management]
    ctypes.CDLL(str(_built("libnvidia-ml.so.1", [management])))
    library = ctypes.CDLL(str(_built("libcuda.so.1", others)), ctypes.RTLD_GLOBAL)
    library.stand_in_readable.restype = ctypes.c_void_p
    library.stand_in_readable.argtypes = [ctypes.c_void_p]
    library.stand_in_pinned_bytes.restype = ctypes.c_size_t
    library.stand_in_start(dry)
