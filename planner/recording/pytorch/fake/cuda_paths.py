"""The operators that PyTorch's C++ writes in terms of others, and differently on CUDA."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from planner.core.cards import Card
from planner.pytorch_internals import dispatch, fake
from planner.pytorch_internals.fake import Kernel, operator
from planner.recording.pytorch.operators import describe

_HALVES = (torch.float16, torch.bfloat16)
_WIDEST_FLASH_HEAD = 256
_MASK_ALIGNMENT = 8
_RECURRENT = "recurrent layers were recorded cell by cell; cuDNN's memory for them differs a little"


def _to_device(own: Kernel, tensor: Tensor, device: torch.device, *args: Any, **kwargs: Any) -> Any:
    return own(tensor, fake.stand_in_for(device), *args, **kwargs)


def _to_options(own: Kernel, tensor: Tensor, device: Any = None, **options: Any) -> Any:
    return own(tensor, device=device and fake.stand_in_for(device), **options)


def _dropout(own: Kernel, tensor: Tensor, p: float, train: bool) -> Any:
    if fake.on_gpu(tensor) and train and 0 < p < 1 and tensor.numel():
        return torch.native_dropout(tensor, p, train)[0]
    return own(tensor, p, train)


def _softmax(fused: str, own: Kernel, tensor: Tensor, dim: int, dtype: Any = None) -> Any:
    """CUDA's kernel widens float16 as it goes, though not bfloat16."""
    if fake.on_gpu(tensor) and (tensor.dtype, dtype) == (torch.float16, torch.float32):
        return operator(fused)(tensor, dim, True)
    return own(tensor, dim, dtype)


def _rms_norm(own: Kernel, tensor: Tensor, shape: Any, weight: Any = None, eps: Any = None) -> Any:
    if fake.on_gpu(tensor):
        return own(tensor, shape, weight, eps)
    return dispatch.decompose(operator("_fused_rms_norm"), tensor, shape, weight, eps)[0]


def _recurrent(note: Callable[[str], None], own: Kernel, tensor: Tensor, *args: Any) -> Any:
    """The CPU's fused layer keeps its activations in a buffer whose size no rule gives."""
    if fake.on_gpu(tensor):
        note(_RECURRENT)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return own(tensor, *args)


def _lstm_cell(own: Kernel, tensor: Tensor, state: Any, *weights: Any) -> Any:
    if not fake.on_gpu(tensor):
        return own(tensor, state, *weights)
    gates = tensor @ weights[0].t(), state[0] @ weights[1].t()
    return operator("_thnn_fused_lstm_cell")(*gates, state[1], *weights[2:])[:2]


def _additive(mask: Tensor, query: Tensor) -> Tensor:
    if mask.dtype != torch.bool:
        return mask
    allowed, masked = (query.new_full((), value) for value in (0, -torch.inf))
    return torch.where(mask, allowed, masked)


def _aligned(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    if any(stride % _MASK_ALIGNMENT for stride in mask.stride()[:-1]):
        length = mask.shape[-1]
        padding = _MASK_ALIGNMENT - length % _MASK_ALIGNMENT
        mask = torch.nn.functional.pad(mask, (0, padding))[..., :length]
    return mask.expand(*query.shape[:3], key.shape[2])


def _attention_kernel(card: Card, operands: list[Tensor], mask: Tensor | None, causal: bool) -> str:
    """The first that can serve. cuDNN's comes earlier on some cards, and keeps the same tensors."""
    query, key, value = operands
    switches: Any = torch.backends.cuda
    strided = [*operands, mask] if mask is not None and mask.shape[-1] > 1 else operands
    if any(t.dim() != 4 or not t.numel() for t in operands) or any(
        t.stride(-1) != 1 for t in strided
    ):
        return "math"
    width, is_grouped = query.shape[-1], query.shape[1] != key.shape[1]
    is_half = query.dtype in _HALVES and card.capability >= (8, 0)
    like_flash = is_half and width == value.shape[-1] <= _WIDEST_FLASH_HEAD
    is_square = not causal or query.shape[2] == key.shape[2]
    if like_flash and mask is None and is_square and switches.flash_sdp_enabled():
        return "flash"
    has_type = is_half or query.dtype in (torch.float16, torch.float32)
    is_aligned = not any(t.shape[-1] * t.dtype.itemsize % 16 for t in operands)
    if has_type and is_aligned and not is_grouped and switches.mem_efficient_sdp_enabled():
        return "efficient"
    learns_mask = mask is not None and mask.requires_grad
    if like_flash and is_aligned and not learns_mask and switches.cudnn_sdp_enabled():
        return "cudnn"
    return "math"


def _attention(
    card: Card,
    own: Kernel,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    operands = [query, key, value]
    if not fake.on_gpu(query):
        return own(*operands, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)
    kernel = _attention_kernel(card, operands, mask, causal)
    mask = None if mask is None else _additive(mask, query)
    if kernel == "math":
        math = operator("_scaled_dot_product_attention_math")
        return math(*operands, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]
    fused = operator(f"_scaled_dot_product_{kernel}_attention")
    if kernel == "flash":
        return fused(*operands, dropout, causal, scale=scale)[0]
    is_trained = torch.is_grad_enabled() and any(t.requires_grad for t in operands)
    mask = None if mask is None else _aligned(mask, query, key)
    return fused(*operands, mask, is_trained, dropout, causal, scale=scale)[0]


@contextmanager
def taking_cuda_paths(card: Card, note: Callable[[str], None]) -> Iterator[None]:
    paths: dict[str, Kernel] = {
        "to.device": _to_device,
        "to.dtype_layout": _to_options,
        "dropout": _dropout,
        "softmax.int": partial(_softmax, "_softmax"),
        "log_softmax.int": partial(_softmax, "_log_softmax"),
        "rms_norm": _rms_norm,
        "lstm_cell": _lstm_cell,
        "lstm.input": partial(_recurrent, note),
        "gru.input": partial(_recurrent, note),
        "scaled_dot_product_attention": partial(_attention, card),
    }
    kernels = {name: partial(path, fake.own_kernel(name)) for name, path in paths.items()}
    # With a kernel of its own, as on CUDA, autograd no longer takes this one apart.
    fused = {"_fused_rms_norm": partial(dispatch.decompose, operator("_fused_rms_norm"))}
    with (
        fake.kernels_replaced("CompositeImplicitAutograd", kernels),
        fake.kernels_replaced("CPU", fused),
    ):
        describe.cache_clear()
        try:
            yield
        finally:
            describe.cache_clear()
