"""What `planner.compile` needs of the dispatcher, autograd and modules, around its graphs."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.utils import _python_dispatch

_C: Any = torch._C
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
SET_GRAD_ENABLED = _C._set_grad_enabled


class EagerMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees the operators that run between compiled graphs, and does not stop the compiler."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def watch_node(self) -> None:
        """For a node's pre-hook. After an exception, autograd restores the stack of modes."""
        if self not in _python_dispatch._get_current_dispatch_mode_stack():
            _python_dispatch._push_mode(self)

    def leave_node(self) -> None:
        """For its hook. Under a mode, autograd would add up its gradients into new memory."""
        if _python_dispatch._get_current_dispatch_mode() is self:
            _python_dispatch._pop_mode()


def is_watched() -> bool:
    return any(
        isinstance(m, EagerMode) for m in _python_dispatch._get_current_dispatch_mode_stack()
    )


class unwatched:  # noqa: N801
    """Unseen by any `EagerMode`. It is entered around every graph, so it is kept quick."""

    def __enter__(self) -> None:
        self._modes = _python_dispatch._get_current_dispatch_mode_stack()
        self._others = [mode for mode in self._modes if not isinstance(mode, EagerMode)]
        self._replace(self._modes, self._others)

    def __exit__(self, *_: Any) -> None:
        self._replace(self._others, self._modes)

    @staticmethod
    def _replace(old: list[Any], new: list[Any]) -> None:
        """PyTorch's own modes have places of their own, below the users'."""
        if len(old) != len(new):
            for mode in old:
                if not hasattr(mode, "_mode_key"):
                    _C._pop_torch_dispatch_stack(None)
            for mode in new:
                if not hasattr(mode, "_mode_key"):
                    _C._push_on_torch_dispatch_stack(mode)


class running_kernels(unwatched):  # noqa: N801
    """As compiled code runs: with no autocast, and unseen."""

    def __enter__(self) -> None:
        self._autocast = _C._DisableAutocast()
        self._autocast.__enter__()
        super().__enter__()

    def __exit__(self, *failure: Any) -> None:
        super().__exit__()
        self._autocast.__exit__(*failure)


def without_modes() -> AbstractContextManager[Any]:
    return _python_dispatch._disable_current_modes()


@contextmanager
def without_function_mode(kind: type) -> Iterator[None]:
    """Dynamo would trace through such a mode, and guard on it."""
    stack = torch.overrides._get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    if not any(isinstance(mode, kind) for mode in stack):
        yield
        return
    others = [mode for mode in stack if not isinstance(mode, kind)]
    _replace_function_modes(others)
    try:
        yield
    finally:
        _replace_function_modes(stack)


def without_any_function_mode() -> AbstractContextManager[Any]:
    """A compiled graph already holds what any mode did to its operators."""
    return without_function_mode(object)


def _replace_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(_C._len_torch_function_stack()):
        _C._pop_torch_function_stack()
    for mode in modes:
        _C._push_on_torch_function_stack(mode)


@cache
def _keys_of_a_new_thread() -> tuple[Any, Any]:
    def read() -> tuple[Any, Any]:
        return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(read).result()


@contextmanager
def dispatcher_restored() -> Iterator[None]:
    """Autograd and the compiler are shut out of a kernel. This lets them in, and autocast not."""
    include, exclude = _keys_of_a_new_thread()
    include = include | _C._dispatch_tls_local_include_set()
    with _C._ForceDispatchKeyGuard(include, exclude):
        yield


def without_torch_function() -> AbstractContextManager[Any]:
    return _C.DisableTorchFunction()  # type: ignore[no-any-return]


def without_subclass_function() -> AbstractContextManager[Any]:
    return _C.DisableTorchFunctionSubclass()  # type: ignore[no-any-return]


def with_subclass_function() -> AbstractContextManager[Any]:
    return _C._EnableTorchFunction()  # type: ignore[no-any-return]


def tensor_without_data(kind: Any, like: torch.Tensor, device: torch.device) -> Any:
    return torch.Tensor._make_wrapper_subclass(
        kind, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
    )


def with_data(weight: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    """A frozen weight of the same class and attributes, as a quantized one needs."""
    twin: torch.Tensor = torch.Tensor._make_subclass(type(weight), data, False)
    twin.__dict__.update(weight.__dict__)
    return twin


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write, through any view."""
    return 0 if tensor.is_inference() else tensor._version


def is_sole_user(tensor: torch.Tensor) -> bool:
    """Whether no other tensor is on its storage. The storage's Python object counts as one."""
    storage = tensor.untyped_storage()
    return bool(_C._storage_Use_Count(storage._cdata) <= 2)


def graph_is_retained() -> bool:
    """Whether the backward pass that is running was asked to keep its graph."""
    return bool(_C._autograd._get_current_graph_task_keep_graph())


def backward_pass() -> int | None:
    """The number of the backward pass that this thread is running."""
    number = int(_C._current_graph_task_id())
    return None if number < 0 else number


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def allocator_counters(device: torch.device) -> Any:
    """As `memory_stats_as_nested_dict`, whose checks take half as long again."""
    return _C._cuda_memoryStats(device.index)


def await_backward_thread(device: torch.device) -> None:
    """An error on one of autograd's threads is raised while another may still be in a node."""
    with torch.inference_mode(False), torch.enable_grad(), unwatched():
        (torch.zeros((), device=device, requires_grad=True) + 1).backward()  # type: ignore[no-untyped-call]


_refused: deque[tuple[int, ...]] = deque([(0, 0)], 1)


@cache
def note_refusals() -> None:
    _C._cuda_attach_out_of_memory_observer(lambda *figures: _refused.append(figures))


def refused_bytes() -> int:
    """Of the segment that the CUDA allocator last failed to get, since `note_refusals`."""
    return _refused[0][1]


def in_custom_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_compiled_node(node: Any) -> bool:
    return hasattr(getattr(node, "_forward_cls", None), "_aot_id")


def home_of(node: Any) -> str:
    """The module that defines a custom node."""
    return getattr(getattr(node, "_forward_cls", None), "__module__", "")


@contextmanager
def without_saving_hooks() -> Iterator[None]:
    """Keeps hooks on saved tensors, such as checkpointing's, from what is saved inside."""
    hooks = []
    while top := _C._autograd._top_saved_tensors_default_hooks(True):
        hooks.append(top)
        _C._autograd._pop_saved_tensors_default_hooks()
    try:
        yield
    finally:
        for pair in reversed(hooks):
            _C._autograd._push_saved_tensors_default_hooks(*pair)


def weights_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def set_weights_of(module: nn.Module, weights: dict[str, Any]) -> None:
    vars(module)["_parameters"] = weights


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def apply_to(module: nn.Module, convert: Callable[[Any], Any], *more: Any, **options: Any) -> None:
    module._apply(convert, *more, **options)  # type: ignore[no-untyped-call]


def resharded_weights(module: Any) -> Iterator[torch.Tensor]:
    """The gathered weights that an FSDP2 module frees after its forward pass."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else None
    for group in filter(None, [state._fsdp_param_group] if groups is None else groups):
        for weight in group.fsdp_params if group._reshard_after_forward else ():
            if hasattr(weight, "_unsharded_param"):
                yield weight._unsharded_param


def is_fsdp_hook(hook: Any) -> bool:
    """It only marks the start of a backward pass, and passes the gradient on."""
    owner = type(getattr(hook, "__self__", None))
    return owner.__module__.startswith("torch.distributed.fsdp.")


def running_ddp() -> Any:
    """The `DistributedDataParallel` whose forward pass is running."""
    return nn.parallel.DistributedDataParallel._active_ddp_module
