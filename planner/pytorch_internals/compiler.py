"""What `planner.compile` needs of PyTorch's compiler, none of which has a public name."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.backends import common
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import default_partition
from torch._guards import TracingContext
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.cpp import CppScheduling
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.utils import align_inputs_from_check_idxs
from torch._subclasses import fake_tensor
from torch.fx import GraphModule
from torch.utils import _python_dispatch
from torch.utils._ordered_set import OrderedSet
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["tree_leaves", "tree_map"]

Boxed = Callable[[list[Any]], Sequence[Any]]  # it takes its arguments as a list, and empties that
Backend = Callable[[GraphModule, list[Any]], Callable[..., Any]]

DEPENDS_ON_DATA = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
ITEM = torch.ops.aten._local_scalar_dense.default  # what `Tensor.item` calls
# Whether the backward pass of a graph can free the gradients that it was given.
FREES_TANGENTS = hasattr(torch.autograd.Function, "boxed_grads_call")


@dataclass
class Code:
    """The Python function that a back end made of one graph. It calls one kernel after another."""

    source: str
    namespace: dict[str, Any]
    run: Boxed
    examples: dict[str, Any]  # its arguments by name, with symbolic sizes
    mutated: Sequence[int] = ()  # the arguments that a generated kernel may write
    aligned: Sequence[int] = ()  # those that the kernels expect on a 16-byte boundary

    def aligning(self, run: Boxed) -> Boxed:
        return align_inputs_from_check_idxs(run, self.aligned, OrderedSet(self.mutated))


@dataclass
class Compiled:
    forward: Code
    backward: Code | None = field(default=None, init=False)

    @property
    def saved(self) -> int:
        """How many results of the forward code, at their end, are there for the backward code."""
        names = self.backward.examples if self.backward else ()
        return sum(not name.startswith(("tangents", "bwd_")) for name in names)


def backend_of(backend: Any, mode: Any, options: Any, dynamic: Any) -> Backend:
    """The back end that `torch.compile` makes of these arguments."""
    if backend != "inductor":
        return torch._TorchCompileWrapper(backend, mode, options, dynamic)  # type: ignore[no-untyped-call]
    return torch._TorchCompileInductorWrapper(mode, options, dynamic)  # type: ignore[no-untyped-call]


def is_inductor(backend: Backend) -> bool:
    return isinstance(backend, torch._TorchCompileInductorWrapper)


def turn_off(backend: Any, setting: str) -> bool:
    """Turns off one of Inductor's settings for this back end, and says whether it was on."""
    if not is_inductor(backend):
        return False
    was_on = backend.config.get(setting, getattr(torch._inductor.config, setting, False))
    backend.config[setting] = False
    return bool(was_on)


def compile_and_replace(
    backend: Backend,
    module: GraphModule,
    examples: list[Any],
    replace: Callable[[Compiled], tuple[Boxed, Boxed]],
) -> Callable[..., Any]:
    """Compile as `backend` does, but run what `replace` makes of the forward and backward code."""
    latest: list[tuple[Compiled, Boxed]] = []
    original = common.aot_module_simplified  # type: ignore[attr-defined]

    def forward_compiler(compiler: Any) -> Any:
        def compile_forward(graph: GraphModule, inputs: list[Any]) -> Boxed:
            compiled = Compiled(_code(compiler, graph, inputs))
            forward, backward = replace(compiled)
            latest.append((compiled, backward))
            return _marked_boxed(forward)

        return compile_forward

    def backward_compiler(compiler: Any) -> Any:
        def compile_backward(graph: GraphModule, inputs: list[Any]) -> Boxed:
            compiled, backward = latest[-1]
            compiled.backward = _code(compiler, graph, inputs)
            # Our backward pass copies what it overwrites in a retained graph, so allow those.
            TracingContext.get().fw_metadata.bw_donated_idxs = []  # type: ignore[union-attr]
            return _marked_boxed(torch.compiler.disable(backward))  # type: ignore[no-untyped-call]

        return compile_backward

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        kwargs["fw_compiler"] = forward_compiler(kwargs["fw_compiler"])
        kwargs["inference_compiler"] = forward_compiler(kwargs["inference_compiler"])
        kwargs["bw_compiler"] = backward_compiler(kwargs["bw_compiler"])
        with patch.object(common, "aot_module_simplified", original):  # for nested graphs
            return original(*args, **kwargs)

    with (
        patch.object(common, "aot_module_simplified", intercepted),
        # A hit in this cache would skip the compilers above. Inductor's own caches still serve.
        torch._functorch.config.patch(
            enable_autograd_cache=False, force_non_lazy_backward_lowering=True
        ),
        # A buffer that is renamed in the code is then one that a kernel updates in place.
        torch._inductor.config.patch(allow_buffer_reuse=False),
    ):
        function = backend(module, examples)
        if latest:
            return function
        # A back end such as "eager", which leaves the backward pass to autograd.
        return common.aot_autograd(
            fw_compiler=boxed_nop,
            partition_fn=default_partition,
            keep_inference_input_mutations=True,
        )(module, examples)


def _marked_boxed(run: Boxed) -> Boxed:
    def boxed(args: list[Any]) -> Sequence[Any]:
        return run(args)

    boxed._boxed_call = True  # type: ignore[attr-defined]
    return boxed


def _code(compiler: Any, graph: GraphModule, inputs: list[Any]) -> Code:
    nodes = graph.graph.find_nodes(op="placeholder")
    examples = {node.name: node.meta.get("val") for node in nodes}
    python = graph.graph.python_code("self")  # a compiler may change the graph
    run = compiler(graph, inputs)
    made = inspect.unwrap(run)  # Dynamo wraps a backward pass, to keep itself out of it
    if isinstance(made, CompiledFxGraph):
        path, constants = made.write_to_disk(), made.constants or None
        module = PyCodeCache.load_by_key_path(made.cache_key, path, made.cache_linemap, constants)
        mutated = list(made.mutated_input_idxs)
        return Code(made.source_code, vars(module), made, examples, mutated, made.inputs_to_check)
    boxed = run if getattr(run, "_boxed_call", False) else lambda args: run(*args)
    return Code(python.src, {**python.globals, "self": graph}, boxed, examples)


@contextmanager
def whole_graphs() -> Iterator[None]:
    """Keeps a model's head and its loss in one graph, which a warning or DDP would break."""
    config = torch._dynamo.config
    warning = getattr(logging.Logger, "warning_once", None)  # which transformers adds
    ignored = config.ignore_logger_methods | ({warning} if warning else set())
    with config.patch(ignore_logger_methods=ignored, optimize_ddp=False):
        yield


@contextmanager
def loops_ungrouped() -> Iterator[None]:
    """On a CPU, Inductor puts loops in a row into one kernel, which holds all their buffers."""
    tag = f"{torch.compiler.config.cache_key_tag} ungrouped"
    with (
        patch.object(CppScheduling, "MAX_FUSED_KERNEL_ARGS_NUM", 0),
        patch.object(torch.compiler.config, "cache_key_tag", tag),
    ):
        yield


def ends_at_break(module: GraphModule) -> bool:
    """The pieces that Dynamo cuts a graph into for DDP do not say, and are taken to."""
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True))


def fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


class EagerMode(_python_dispatch.TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees the operators that run between compiled graphs, and does not stop the compiler."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@contextmanager
def running_kernels() -> Iterator[None]:
    """As compiled code runs: with no autocast, and unseen by an `EagerMode`."""
    modes = _python_dispatch._get_current_dispatch_mode_stack()
    with ExitStack() as stack:
        stack.enter_context(torch._C._DisableAutocast())
        if any(isinstance(mode, EagerMode) for mode in modes):
            stack.enter_context(without_modes())
            for mode in modes:
                if not isinstance(mode, EagerMode):
                    _python_dispatch._push_mode(mode)
                    stack.callback(_python_dispatch._pop_mode)
        yield


def without_modes() -> AbstractContextManager[Any]:
    return _python_dispatch._disable_current_modes()


def is_tracing() -> bool:
    return TracingContext.try_get() is not None


@cache
def _keys_of_a_new_thread() -> tuple[Any, Any]:
    def read() -> tuple[Any, Any]:
        return (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(read).result()


@contextmanager
def dispatcher_restored() -> Iterator[None]:
    """Autograd and the compiler are shut out of a custom operator's kernel. This lets them in."""
    with without_modes(), torch._C._ForceDispatchKeyGuard(*_keys_of_a_new_thread()):
        yield


def without_torch_function() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def tensor_without_data(kind: Any, shape: Sequence[int], **properties: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(kind, shape, **properties)


def graph_is_retained() -> bool:
    """Whether the backward pass that is running was asked to keep its graph."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def version_of(tensor: torch.Tensor) -> int:
    """It rises with each write, through any view."""
    return 0 if tensor.is_inference() else tensor._version


def size_hint(size: Any) -> int:
    """A symbolic size as it is in the call being compiled, with no guard on it."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def symbol_of(size: Any) -> Any:
    """A symbolic size as a SymPy expression."""
    return size.node.expr
