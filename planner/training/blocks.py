"""A model as the blocks that are compiled one by one, with eager code between them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch
from torch import nn

from planner.pytorch_internals import compiler, eager
from planner.training.deferred.tensors import Deferred
from planner.training.runtime.calls import Call, Caller, active_call
from planner.training.runtime.logits import Heads

_CONTAINERS = (nn.ModuleList, nn.Sequential, nn.ModuleDict)
_LONG_LIST = 4  # a longer one holds the blocks, whatever lists they have inside


def _is_composite(module: nn.Module) -> bool:
    return next(module.children(), None) is not None


def _is_worth_compiling(module: nn.Module) -> bool:
    """One of PyTorch's own layers is a single kernel already."""
    is_own_layer = type(module).forward.__module__.startswith("torch.nn.")
    has_weights = next(module.parameters(False), None) is not None
    return _is_composite(module) or (has_weights and not is_own_layer)


def _repeats(module: nn.Module) -> int:
    """How many blocks of one class it lists."""
    if not isinstance(module, _CONTAINERS) or isinstance(module, nn.ModuleDict):
        return 0
    count = max(Counter(type(m) for m in module.children() if _is_composite(m)).values(), default=0)
    return count if count > 1 or isinstance(module, nn.ModuleList) else 0


def depth_of(module: nn.Module) -> int:
    return max(map(_repeats, module.modules()))


def _blocks_in(module: nn.Module) -> Iterator[nn.Module]:
    """The members of its lists, and each part beside them that is more than one kernel."""
    count = _repeats(module)
    inner = max((depth_of(child) for child in module.children()), default=0)
    holds_blocks = count > _LONG_LIST or 0 < count >= inner
    for child in filter(_is_worth_compiling, module.children()):
        is_callable = type(child).forward is not nn.Module.forward
        if is_callable and (holds_blocks or not depth_of(child)):
            yield child
        else:
            yield from _blocks_in(child)


def _call_block(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@cache
def _function_for(kind: Any) -> Callable[..., Any]:
    """Dynamo makes a size dynamic once it has seen two, so blocks of other sizes are kept apart."""
    return compiler.with_own_cache(_call_block)


def _kind_of(module: nn.Module) -> Any:
    return type(module), *(tuple(weight.shape) for weight in module.parameters())


class _Block:
    """It stands in for a module's `forward` while a planned step is under way."""

    def __init__(self, blocks: "Blocks", module: nn.Module, compiled: Callable[..., Any]) -> None:
        self.blocks, self.module, self._compiled = blocks, module, compiled
        self.modules, self.following = list(module.modules()), list[nn.Module]()
        self.repeats = 0
        self.own_forward: Any = None  # what the instance had under that name
        self.__wrapped__: Callable[..., Any] = module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or (not active_call() and eager.backward_pass() is None):
            return self.__wrapped__(*args, **kwargs)
        # In a backward pass, checkpointing around the block is running it again.
        return self.blocks.caller.call(lambda call: self._run(call, args, kwargs), (args, kwargs))

    def _run(self, call: Call, args: Any, kwargs: Any) -> Any:
        streamer = self.blocks.caller.session.streamer
        with ExitStack() as stack:
            if streamer.hosted:
                with eager.running_kernels():
                    call.step.settle()
                stack.enter_context(streamer.block(self.modules, self.following))
            if not call.is_compiled or any(isinstance(arg, Deferred) for arg in args):
                return self.__wrapped__(*args, **kwargs)
            stack.enter_context(call.inside_block(self.repeats, self.blocks.head_width))
            stack.enter_context(eager.without_function_mode(Heads))
            return self._compiled(self.__wrapped__, *args, **kwargs)

    def __reduce__(self) -> Any:
        return (
            (getattr, (self.module, "forward"))
            if self.own_forward is None
            else (_same, (self.own_forward,))
        )


def _same(value: Any) -> Any:
    return value


class Blocks:
    def __init__(self, caller: Caller, compile: Callable[[Callable[..., Any]], Any]) -> None:
        self.caller, self._compile = caller, compile
        self.depth = self.head_width = 0
        self.is_installed = False
        self._blocks: list[_Block] = []
        self._modules: Sequence[nn.Module] = ()

    def find(self) -> None:
        modules = self.caller.session.modules
        if modules is self._modules or list(map(id, modules)) == list(map(id, self._modules)):
            return
        self.remove()
        inner = {id(child) for module in modules for child in module.children()}
        roots = [module for module in modules if id(module) not in inner]
        found = list(dict.fromkeys(block for root in roots for block in _blocks_in(root)))
        kinds = list(map(_kind_of, found))
        compiled = {kind: self._compile(_function_for(kind)) for kind in kinds}
        self._blocks = [
            _Block(self, m, compiled[kind]) for m, kind in zip(found, kinds, strict=True)
        ]
        for at, block in enumerate(self._blocks):
            block.repeats = kinds[at + 1 :].count(kinds[at])
            block.following = self._blocks[at + 1].modules if self._blocks[at + 1 :] else []
        repeated = {
            id(m)
            for b, k in zip(self._blocks, kinds, strict=True)
            if kinds.count(k) > 1
            for m in b.modules
        }
        widths = (
            m.out_features for m in modules if isinstance(m, nn.Linear) and id(m) not in repeated
        )
        self.head_width, self._modules = max(widths, default=0), modules
        self.depth = max(map(depth_of, roots), default=0)

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def install(self) -> None:
        for block in self._blocks if not self.is_installed else ():
            attributes = vars(block.module)
            if isinstance(other := attributes.get("forward"), _Block):  # of another planned model
                other.blocks.remove()
            block.own_forward, block.__wrapped__ = attributes.get("forward"), block.module.forward
            attributes["forward"] = block
        self.is_installed = True

    def remove(self) -> None:
        for block in self._blocks if self.is_installed else ():
            attributes = vars(block.module)
            if attributes.get("forward") is block:
                del attributes["forward"]
                attributes |= {} if block.own_forward is None else {"forward": block.own_forward}
        self.is_installed = False
