"""A stand-in for an H100, made of host memory, on which PyTorch's CUDA code runs. It is no GPU.

A small library answers the CUDA runtime's calls, so these are PyTorch's own: the caching allocator
and its statistics, generators, streams, autograd's device thread, the choice of attention kernel,
and all of Dynamo, AOTAutograd and Inductor. Host code that reads a device pointer crashes, as it
would on a GPU.

By default values are computed: Triton's kernels by its interpreter, and ATen's by their CPU twins.
With `dry`, launches are dropped and only small integer tensors in eager code get values, so a model
of full size allocates what it really would. No time is real. cuBLAS and cuDNN take no workspace.
"""

import atexit
import os
import sys
import time

from tests.stand_in import runtime


def install(dry=False):
    """Makes "cuda" mean the stand-in for the rest of this process."""
    if "torch" in sys.modules:
        raise RuntimeError("the stand-in has to be installed before PyTorch is imported")
    runtime.load(dry)
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # transformers would download kernels
    # What is tuned here must not be found later by a real GPU of the same name.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(runtime.FOLDER / "inductor"))

    import torch

    torch.cuda.init()
    # Autograd's device thread frees Python objects after `backward` has returned. If Python is
    # shutting down by then, PyTorch aborts (its issue 38228), and it offers no way to wait.
    atexit.register(time.sleep, 0.1)

    from tests.stand_in import aten, triton_kernels

    aten.replace_kernels(dry)
    triton_kernels.replace_launches(dry)
