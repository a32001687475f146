"""The memory that an optimizer takes for each parameter, from a step on tensors with no data."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor
from torch.optim import Optimizer

from planner.pytorch_internals import compiler, eager
from planner.pytorch_internals.dispatch import schema_of
from planner.recording.pytorch.operators import describe, tensors_in
from planner.training.runtime.log import Storages
from planner.training.step.record import Update
from planner.training.tensors import block_bytes, key_of, plain_tensors

OptimizerLike = Optimizer | type[Optimizer]

_HOST = torch.device("cpu")
_MOST_CALLS = 10_000  # for one parameter; a loop that waits for ones to converge never ends


class Needs(NamedTuple):
    state: int
    temporaries: int
    at_once: bool  # it holds the temporaries of all its parameters together


class Optimizers:
    """Which optimizer steps each weight. One that has stepped has state, so it is held weakly."""

    def __init__(self, expected: Sequence[OptimizerLike]) -> None:
        self._expected = [inner for each in expected for inner in wrapped_by(each) or [each]]
        self._stepping: list[ref[Optimizer]] = []

    @property
    def stepping(self) -> list[Optimizer]:
        """The latest first."""
        return list(filter(None, (each() for each in self._stepping)))

    @property
    def instances(self) -> list[Optimizer]:
        return self.stepping + [each for each in self._expected if isinstance(each, Optimizer)]

    def of(self, weight: Tensor) -> OptimizerLike | None:
        known = [*self.instances, *self._expected]
        return next((o for o in known if isinstance(o, type) or _group_of(o, weight)), None)

    def adopt(self, optimizer: Optimizer) -> None:
        """It takes the place of a class, and of any that was expected for its weights."""
        weights = weights_of(optimizer)
        self._stepping = list(map(ref, [optimizer, *self.stepping]))
        self._expected = [
            other
            for other in self._expected
            if isinstance(other, Optimizer) and not any(_group_of(other, w) for w in weights)
        ]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def wrapped_by(optimizer: OptimizerLike) -> list[OptimizerLike]:
    """Those to which it hands its step, as Accelerate's, SAM and Lookahead do."""
    held = compiler.tree_leaves(vars(optimizer)) if isinstance(optimizer, Optimizer) else []
    return [value for value in held if isinstance(value, Optimizer) and value is not optimizer]


def steps_each_parameter_alone(kind: type[Optimizer]) -> bool:
    """Then stepping a few at a time gives the same bits."""
    home = bare_step(kind).__module__
    is_known = home.startswith("torch.optim.") or home == "transformers.optimization"
    return is_known and not issubclass(kind, torch.optim.LBFGS)


def bare_step(kind: type[Optimizer]) -> Any:
    """Without the wrapper that runs the hooks."""
    step: Any = kind.step
    while getattr(step, "hooked", False):
        step = step.__wrapped__
    return step


def with_groups(optimizer: Optimizer, groups: list[dict[str, Any]], state: Any) -> Optimizer:
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer), param_groups=groups, state=state)
    return other


def _on_ones(function: Any, args: Any, kwargs: Any) -> Any:
    """For an operator that needs data. With ones, a mask selects the most that it can."""

    def ones(value: Any) -> Any:
        is_elsewhere = isinstance(value, Tensor) and not value.is_cpu
        return torch.ones_like(value, device=_HOST) if is_elsewhere else value

    def without_data(value: Any) -> Any:
        is_kept = not isinstance(value, Tensor) or kwargs.get("device") == _HOST
        return value if is_kept else value.to("meta")

    args, kwargs = compiler.tree_map(ones, (args, kwargs))
    return compiler.tree_map(without_data, function(*args, **kwargs))


class _Meter(eager.EagerMode):  # type: ignore[no-untyped-call]
    """What the step reads of tensors with no data is ones. It writes to none of the user's."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.made, self.peak = device, Storages(), 0
        self._calls = 0
        self._own: list[Tensor] = []  # those with data, such as a count of steps

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        operator, kwargs = describe(function), kwargs or {}
        self._calls += 1
        if self._calls > _MOST_CALLS:
            raise TimeoutError
        written = [tensor for tensor in operator.written(args, kwargs) if not tensor.is_meta]
        if not set(map(key_of, written)) <= set(map(key_of, self._own)):
            return None if operator.name.startswith("_foreach") else written[0]
        try:
            result = function(*args, **kwargs)
        except RuntimeError:
            if operator.is_builtin:
                result = _on_ones(function, args, kwargs)
            elif schema_of(function).returns:  # another library's may be a collective, so never run
                raise
            else:
                result = None
        self.made.freed()
        given = set(map(key_of, tensors_in([*args, *kwargs.values()])))
        for tensor in tensors_in([result]):
            is_new = key_of(tensor) not in given or operator.name == "lift_fresh"
            if is_new and not tensor.is_meta:
                self._own.append(tensor)
            elif is_new and key_of(tensor) not in self.made.numbers:
                self.made.add(tensor, 0, block_bytes(tensor.nbytes, self._device))
        self.peak = max(self.peak, self.made.total)
        return result


_known: dict[Any, Needs] = {}


def needs_of(optimizer: OptimizerLike | None, weight: Tensor, device: torch.device) -> Needs:
    [local, *_] = plain_tensors([weight])
    if optimizer is None:
        return Needs(0, 0, False)
    if isinstance(optimizer, type):
        optimizer = _example_of(cast(Any, optimizer))
        group: dict[str, Any] | None = optimizer.param_groups[0]
    else:
        group = _group_of(optimizer, weight)
    if group is None:
        return Needs(0, 0, False)
    flags = [
        (name, bool(value))
        for name, value in group.items()
        if isinstance(value, int | float) and name != "lr"
    ]
    key = type(optimizer), *flags, group.get("foreach"), local.shape, local.dtype, device
    if key not in _known:
        with eager.without_modes(), eager.without_torch_function(), torch.inference_mode(False):
            _known[key] = _dry_step(optimizer, group, local, device)
    return _known[key]


@cache
def _example_of(kind: type[Optimizer]) -> Optimizer:
    return kind([torch.empty(2, 2, device="meta", requires_grad=True)])  # type: ignore[call-arg]


_places: WeakKeyDictionary[Optimizer, dict[int, int]] = WeakKeyDictionary()


def _group_of(optimizer: Optimizer, weight: Tensor) -> dict[str, Any] | None:
    groups = optimizer.param_groups
    if len(_places.get(optimizer, ())) != sum(len(group["params"]) for group in groups):
        _places[optimizer] = {id(w): at for at, g in enumerate(groups) for w in g["params"]}
    at = _places.get(optimizer, {}).get(id(weight))
    return None if at is None else groups[at]


def _dry_step(
    optimizer: Optimizer, group: dict[str, Any], like: Tensor, device: torch.device
) -> Needs:
    weight = torch.nn.Parameter(torch.empty(like.shape, dtype=like.dtype, device="meta"))
    weight.grad = torch.empty_like(weight)
    is_fused, by_default = bool(group.get("fused")), device.type == "cuda" and "foreach" in group
    at_once = not is_fused and (by_default if group.get("foreach") is None else group["foreach"])
    settings = dict.fromkeys(group.keys() & {"fused", "capturable"}, False)
    settings |= {"foreach": at_once} if "foreach" in group else {}
    dry = with_groups(optimizer, [{**group, **settings, "params": [weight]}], defaultdict(dict))
    vars(dry).update(compiler.tree_map(lambda leaf: leaf, vars(dry)))  # its lists are its own
    try:
        with _Meter(device) as meter:
            bare_step(type(optimizer))(dry)
    except Exception:
        # One with kernels of its own has, as a rule, made its state by then. If not, Adam's counts.
        if not dry.state[weight]:
            size = block_bytes(4 * like.numel(), device)
            return Needs(2 * size, size, False)
    kept = [
        t
        for t in tensors_in(dry.state[weight].values())
        if t.is_meta or is_fused or device.type == "cpu"
    ]
    state = sum(block_bytes(tensor.nbytes, device) for tensor in kept)
    return Needs(state, 0 if is_fused else max(meter.peak - state, 0), bool(at_once))


def slice_bytes(needs: Needs, weight: Tensor, device: torch.device, is_hosted: bool) -> int:
    """What stepping one parameter adds to what stays on the device."""
    fetched = 2 * block_bytes(weight.nbytes, device) + needs.state if is_hosted else 0
    return needs.temporaries + fetched


def update_of(
    optimizers: Optimizers,
    weights: Iterable[Tensor],
    device: torch.device,
    hosted: Container[int],
) -> Update:
    """They step one after another."""
    stepped: dict[OptimizerLike, list[Tensor]] = defaultdict(list)
    for weight in weights:
        if optimizer := optimizers.of(weight):
            stepped[optimizer].append(weight)
    updates = [_update_of(optimizer, own, device, hosted) for optimizer, own in stepped.items()]
    return Update(*map(max, zip(*updates, strict=True)))


def _update_of(
    optimizer: OptimizerLike, weights: list[Tensor], device: torch.device, hosted: Container[int]
) -> Update:
    needs = [needs_of(optimizer, weight, device) for weight in weights]
    # A loop over the parameters still holds one's temporaries when it makes the next one's.
    apart = sorted(need.temporaries for need in needs if not need.at_once)[-2:]
    whole = sum(apart) + sum(need.temporaries for need in needs if need.at_once)
    if not steps_each_parameter_alone(
        optimizer if isinstance(optimizer, type) else type(optimizer)
    ):
        return Update(whole, whole)
    pairs = zip(needs, weights, strict=True)
    return Update(max(slice_bytes(n, w, device, id(w) in hosted) for n, w in pairs), whole)
