"""What `planner.compile` needs of PyTorch's compiler, none of which has a public name."""

import copy
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple, cast
from unittest.mock import patch

import torch
import torch._dynamo
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.backends import common
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch._aot_autograd.frontend_utils import process_inputs
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._guards import CompileContext, TracingContext, compile_context, tracing
from torch._inductor.codecache import PyCodeCache
from torch._inductor.output_code import CompiledFxGraph
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import align_inputs_from_check_idxs
from torch._inductor.virtualized import V
from torch._subclasses import fake_tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import ShapeEnv, has_free_symbols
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
# Before each kernel, generated code gives this name the buffers that the scheduler says it writes.
WRITES = "scheduler_writes"
_copies = count()
_RECOMPILES = 256  # a block is traced again for each layer that has an index into a cache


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
        return torch._TorchCompileWrapper(backend, mode, options, dynamic)
    return torch._TorchCompileInductorWrapper(mode, options, dynamic)


def without_tuning(backend: Any) -> Backend:
    """The same back end, except that it times nothing, which would take memory."""
    quiet = copy.copy(backend)
    off = (
        "triton.autotune_pointwise",
        "shape_padding",
        "max_autotune",
        "coordinate_descent_tuning",
    )
    quiet.config = backend.config | dict.fromkeys(off, False)
    return quiet  # type: ignore[no-any-return]


def is_inductor(backend: Backend) -> bool:
    return isinstance(backend, torch._TorchCompileInductorWrapper)


def turn_off(backend: Any, setting: str) -> bool:
    """Turns off one of Inductor's settings for this back end, and says whether it was on."""
    if not is_inductor(backend):
        return False
    was_on = backend.config.get(setting, getattr(torch._inductor.config, setting, False))
    backend.config[setting] = False
    return bool(was_on)


class Rewrites(NamedTuple):
    """Changes to AOTAutograd's graphs, each made in place."""

    joint: Callable[[GraphModule, int], object]  # given the number of the forward pass's results
    half: Callable[[GraphModule], object]


def compile_and_replace(
    backend: Backend,
    module: GraphModule,
    examples: list[Any],
    replace: Callable[[Compiled], tuple[Boxed, Boxed]],
    rewrites: Sequence[Rewrites] = (),
    pads: bool = True,
) -> Callable[..., Any]:
    """Compile as `backend` does, but run what `replace` makes of the forward and backward code.

    Without `pads`, Inductor does not time padded products, for which it allocates their operands.
    """
    latest: list[tuple[Compiled, Boxed]] = []
    original = common.aot_module_simplified  # type: ignore[attr-defined]

    def code(compiler: Any, graph: GraphModule, inputs: list[Any]) -> Code:
        for rewrite in rewrites:
            rewrite.half(graph)
        return _code(compiler, graph, inputs)

    def forward_compiler(compiler: Any) -> Any:
        def compile_forward(graph: GraphModule, inputs: list[Any]) -> Boxed:
            compiled = Compiled(code(compiler, graph, inputs))
            forward, backward = replace(compiled)
            latest.append((compiled, backward))
            return _marked_boxed(forward)

        return compile_forward

    def backward_compiler(compiler: Any) -> Any:
        def compile_backward(graph: GraphModule, inputs: list[Any]) -> Boxed:
            compiled, backward = latest[-1]
            compiled.backward = code(compiler, graph, inputs)
            # Our backward pass copies what it overwrites in a retained graph, so allow those.
            TracingContext.get().fw_metadata.bw_donated_idxs = []  # type: ignore[union-attr]
            return _marked_boxed(torch.compiler.disable(backward))  # type: ignore[no-untyped-call]

        return compile_backward

    def partitioner(partition: Any) -> Any:
        def run(joint: GraphModule, inputs: Any, **options: Any) -> Any:
            for rewrite in rewrites:
                rewrite.joint(joint, options["num_fwd_outputs"])
            return partition(joint, inputs, **options)

        return run

    def intercepted(*args: Any, **kwargs: Any) -> Any:
        kwargs["fw_compiler"] = forward_compiler(kwargs["fw_compiler"])
        kwargs["inference_compiler"] = forward_compiler(kwargs["inference_compiler"])
        kwargs["bw_compiler"] = backward_compiler(kwargs["bw_compiler"])
        kwargs["partition_fn"] = partitioner(
            kwargs.get("partition_fn", min_cut_rematerialization_partition)
        )
        with patch.object(common, "aot_module_simplified", original):  # for nested graphs
            return original(*args, **kwargs)

    settings = torch._inductor.config
    with (
        patch.object(common, "aot_module_simplified", intercepted),
        # A hit in this cache would skip the compilers above. Inductor's own caches still serve.
        torch._functorch.config.patch(
            enable_autograd_cache=False, force_non_lazy_backward_lowering=True
        ),
        # A buffer that is renamed in the code is then one that a kernel updates in place.
        settings.patch(allow_buffer_reuse=False, shape_padding=pads and settings.shape_padding),
        _stating_writes(),
    ):
        function = backend(module, examples)
        if latest:
            return function
        # A back end such as "eager", which leaves the backward pass to autograd.
        return common.aot_autograd(fw_compiler=boxed_nop, keep_inference_input_mutations=True)(
            module, examples
        )


@contextmanager
def _stating_writes() -> Iterator[None]:
    enter = Scheduler.enter_context

    def enter_and_state(scheduler: Any, node: Any) -> None:
        enter(scheduler, node)
        if (device := node.get_device()) is None or device.type == "cpu":
            return  # a C++ kernel's `const` parameters say it, and its compiler checks them
        names = {dependency.name for dependency in node.read_writes.writes}
        for output in node.get_outputs():
            names |= {output.get_name(), *output.get_mutations()}
        names |= {scheduler.mutation_real_name.get(name, name) for name in names}
        V.graph.wrapper_code.writeline(f"{WRITES} = {' '.join(sorted(names))!r}")  # type: ignore[no-untyped-call]

    tag = f"{torch.compiler.config.cache_key_tag} {WRITES}"  # cached code must have them too
    with (
        patch.object(Scheduler, "enter_context", enter_and_state),
        patch.object(torch.compiler.config, "cache_key_tag", tag),
    ):
        yield


class Traced:
    """A graph of Dynamo's, with what it takes to compile it after Dynamo has returned."""

    def __init__(self, module: GraphModule, examples: list[Any]) -> None:
        self.module = copy.deepcopy(module)
        self._contexts = TracingContext.get(), CompileContext.try_get()
        self._mode = cast(Any, self._contexts[0].fake_mode)
        settings: Any = SimpleNamespace(
            num_params_buffers=0, is_export=False, static_input_indices=[]
        )
        found: Any = process_inputs(list(examples), settings, self._mode, self._mode.shape_env)
        self.examples = list(found[0] if isinstance(found, tuple) else found)
        for node in self.module.graph.nodes:
            node.meta.pop("grapharg", None)  # it holds the real tensor

    def piece(self, module: GraphModule, examples: list[Any]) -> "Traced":
        piece = copy.copy(self)
        piece.module, piece.examples = module, examples
        return piece

    def like(self, example: Any) -> Any:
        """An example for a value from inside the graph, to be an input of a piece of it."""
        if not isinstance(example, torch.Tensor):
            return example
        with self._mode, torch.enable_grad():
            made = torch.empty_strided(
                example.shape, example.stride(), dtype=example.dtype, device=example.device
            )
            return made.requires_grad_().clone() if example.requires_grad else made

    @contextmanager
    def resumed(self, is_static: bool = False) -> Iterator[None]:
        """With `is_static`, for real arguments and for their sizes alone."""
        context = self._contexts[0]
        if is_static:
            context = TracingContext(
                fake_tensor.FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)
            )
        utils = torch._dynamo.utils
        with (
            tracing(context),
            compile_context(self._contexts[1]),
            utils.get_metrics_context(),
            utils.preserve_rng_state(),
        ):
            yield

    def guard(self) -> Callable[[Sequence[Any]], bool]:
        """Whether what has been compiled so far serves some arguments. Dynamo's own guards do not
        hold what a later compile assumed, such as that an index fits in 32 bits."""
        places = [at for at, e in enumerate(self.examples) if isinstance(e, torch.SymInt)]
        shapes, sizes = self._mode.shape_env, [self.examples[at] for at in places]
        guards = shapes.get_pruned_guards(sizes)
        text = shapes.produce_guards_expression(sizes, guards=guards) if sizes else None
        if not text:
            return lambda _: True
        known: dict[tuple[int, ...], bool] = {}

        def holds(args: Sequence[Any]) -> bool:
            if (key := tuple(args[at] for at in places)) not in known:
                known[key] = bool(shapes.evaluate_guards_expression(text, key))
            return known[key]

        return holds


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
def dynamo_settings() -> Iterator[None]:
    """For a planned call. DDP would cut graphs into pieces that cannot be compiled again."""
    config: Any = torch._dynamo.config
    before = config.optimize_ddp, config.recompile_limit, config.accumulated_recompile_limit
    config.optimize_ddp = False
    config.recompile_limit = max(before[1], _RECOMPILES)
    config.accumulated_recompile_limit = max(before[2], _RECOMPILES)
    try:
        yield
    finally:
        config.optimize_ddp, config.recompile_limit, config.accumulated_recompile_limit = before


def with_own_cache(function: Any) -> Callable[..., Any]:
    """A copy of the function, for which Dynamo keeps its graphs and its dynamic sizes apart."""
    name = f"{function.__name__}_{next(_copies)}"
    code = function.__code__.replace(co_name=name)
    return FunctionType(code, function.__globals__, name, None, function.__closure__)


def signature_of(module: GraphModule, examples: Sequence[Any]) -> str | None:
    """Equal for graphs that compile to the same code. None where that is not certain."""
    modules: list[Any] = list(module.modules())
    is_closed = all(
        isinstance(m, GraphModule) and not (m._parameters or m._buffers) for m in modules
    )
    tensors = [e for e in examples if type(e) in (torch.Tensor, torch.nn.Parameter)]
    nodes = [node for m in modules for node in m.graph.nodes] if is_closed else []
    has_attributes = any(
        node.op == "get_attr"
        and not isinstance(getattr(node.graph.owning_module, node.target), GraphModule)
        for node in nodes
    )
    is_static = not any(
        has_free_symbols(n.meta.get("example_value"))
        for n in nodes
        if isinstance(n.meta.get("example_value"), torch.Tensor)
    )
    if not is_closed or has_attributes or len(tensors) < len(examples) or not is_static:
        return None
    storages = [tensor.untyped_storage()._cdata for tensor in tensors]
    facts = [
        (
            t.shape,
            t.stride(),
            t.storage_offset(),
            t.dtype,
            t.device,
            t.requires_grad,
            storages.index(key),
        )
        for t, key in zip(tensors, storages, strict=True)
    ]
    functions = [id(node.target) for node in nodes if node.op == "call_function"]
    state = torch._C._dynamo.guards.GlobalStateGuard().__getstate__()
    settings = torch._inductor.config.get_hash(), torch._functorch.config.get_hash()
    return repr(
        ([m.code for m in modules], functions, facts, state, settings, ends_at_break(module))
    )


def can_wait(module: GraphModule) -> bool:
    """To compile a graph that reads a float from a tensor, Dynamo may have to trace it again."""
    return not any(node.target == "item" for node in module.graph.nodes)


def largest_bytes(module: GraphModule) -> int:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    tensors = (value for value in values if isinstance(value, torch.Tensor))
    return max((size_hint(tensor.numel()) * tensor.element_size() for tensor in tensors), default=0)


def never_trace(kind: type[torch.Tensor]) -> None:
    """Dynamo breaks its graph at any use of a tensor of this class."""
    torch._dynamo.config.nontraceable_tensor_subclasses.add(kind)


def cause_of(error: BaseException) -> BaseException:
    """Dynamo wraps what a back end raises."""
    return getattr(error, "inner_exception", error)


def tuning_bytes(kernel: Any, written: int, device: torch.device) -> int:
    """What a Triton kernel takes at its first run, to time its variants."""
    if len(getattr(kernel, "launchers", ())) == 1 and not kernel.inductor_meta.get(
        "coordinate_descent_tuning"
    ):
        return 0
    flushed = max(torch.cuda.get_device_properties(device).L2_cache_size, 256 * 10**6)
    return flushed + written


def forgo_tuning(kernel: Any) -> None:
    kernel.launchers = kernel.launchers[:1]
    kernel.configs = kernel.configs and kernel.configs[:1]
    kernel.inductor_meta["coordinate_descent_tuning"] = False


def ends_at_break(module: GraphModule) -> bool:
    return bool(getattr(getattr(module, "compile_subgraph_reason", None), "graph_break", True))


def fake_mode() -> Any:
    return fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)


def is_tracing() -> bool:
    return TracingContext.try_get() is not None


def size_hint(size: Any) -> int:
    """A symbolic size as it is in the call being compiled, with no guard on it."""
    return int(size.node.hint or 0) if isinstance(size, torch.SymInt) else int(size)


def symbol_of(size: Any) -> Any:
    """A symbolic size as a SymPy expression."""
    return size.node.expr
