"""The memory that an optimizer takes for each parameter, from a step on tensors with no data."""

from collections import defaultdict
from collections.abc import Container, Sequence
from functools import cache
from typing import Any, NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.optim import Optimizer

from planner.core.errors import InputError
from planner.pytorch_internals import eager
from planner.recording.pytorch.operators import tensors_in
from planner.training.runtime.log import Storages
from planner.training.step.record import Update
from planner.training.tensors import block_bytes, key_of, plain_tensors

OptimizerLike = Optimizer | type[Optimizer]


class Needs(NamedTuple):
    state: int
    temporaries: int
    at_once: bool  # it holds the temporaries of all its parameters together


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


class _Meter(eager.EagerMode):  # type: ignore[no-untyped-call]
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self.made, self.peak = device, Storages(), 0

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        self.made.freed()
        given = set(map(key_of, tensors_in([*args, *(kwargs or {}).values()])))
        for tensor in tensors_in([result]):
            if tensor.is_meta and key_of(tensor) not in given | self.made.numbers.keys():
                self.made.add(tensor, 0, block_bytes(tensor.nbytes, self._device))
        self.peak = max(self.peak, self.made.total)
        return result


_known: dict[Any, Needs] = {}


def needs_of(optimizer: OptimizerLike, weight: Tensor, device: torch.device) -> Needs:
    [local, *_] = plain_tensors([weight])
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
    try:
        with _Meter(device) as meter:
            bare_step(type(optimizer))(dry)
    except Exception as error:
        # One that reads its data has, as a rule, made its state by then.
        if not dry.state[weight]:
            raise InputError(
                f"cannot tell how much state {type(optimizer).__name__} keeps ({error}); "
                "leave out optimizer=, and take its state off the budget"
            ) from error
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
    optimizer: OptimizerLike | None,
    weights: Sequence[Tensor],
    device: torch.device,
    hosted: Container[int],
) -> Update:
    if optimizer is None or not weights:
        return Update()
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
