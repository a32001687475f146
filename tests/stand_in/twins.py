"""CPU tensors over the device's bytes, and CUDA operators run on them by their CPU kernels."""

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.stand_in import runtime

_USUAL_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


def on_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    if not (isinstance(value, torch.Tensor) and value.is_cuda):
        return value
    memory = value.untyped_storage()
    address = runtime.library.stand_in_readable(torch._C.StorageBase.data_ptr(memory)) or 0
    memory = torch._C._construct_storage_from_data_pointer(
        address, torch.device("cpu"), memory.nbytes()
    )
    twin = torch.empty(0, dtype=value.dtype, device="cpu")
    return twin.set_(memory, value.storage_offset(), value.shape, value.stride())


def _empty_like(tensor, device="cuda"):
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def empty_results(function, args, kwargs):
    """Laid out as the compiler expects them, which a CPU kernel's need not be."""
    with torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS), _disable_current_modes(), FakeTensorMode():
        args, kwargs = tree_map_only(
            torch.Tensor, lambda t: _empty_like(t, t.device), (args, kwargs)
        )
        results = function(*args, **kwargs)
    return tree_map_only(torch.Tensor, _empty_like, results)


def fill(results, values):
    for result, value in zip(tree_leaves(results), tree_leaves(values), strict=False):
        if result is not None and value is not None:
            on_host(result).copy_(value)


def by_name(op, args, kwargs):
    formals = op._schema.arguments
    given = {formal.name: value for formal, value in zip(formals, args, strict=False)} | kwargs
    return {formal.name: given.get(formal.name, formal.default_value) for formal in formals}


def next_seed(generator=None):
    """Advances a CUDA generator as a kernel would, so that restoring its state repeats the draw."""
    generator = generator or torch.cuda.default_generators[0]
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset())) % 2**62


def with_numbers_wrapped(op, args):
    """A number that stood for a tensor has reached Python as a number again."""
    return [
        torch.tensor(value, device="cpu")
        if isinstance(value, int | float | complex) and str(formal.type) == "Tensor"
        else value
        for value, formal in zip(args, op._schema.arguments, strict=False)
    ]


def run_on_cpu(op, *args, **kwargs):
    if not torch._C._should_allow_numbers_as_tensors(op._opname):
        args = with_numbers_wrapped(op, args)
    twin_args, twin_kwargs = tree_map(on_host, (args, kwargs))
    for name in (formal.name for formal in op._schema.arguments if formal.is_out):
        if isinstance(kwargs[name], torch.Tensor) and not kwargs[name].numel():
            twin_kwargs[name] = twin_kwargs[name].clone()  # so that it can grow
    twins = map(id, tree_leaves((twin_args, twin_kwargs)))
    originals = dict(zip(twins, tree_leaves((args, kwargs)), strict=True))

    is_random = torch.Tag.nondeterministic_seeded in op.tags
    with torch.random.fork_rng([], enabled=is_random):
        if is_random:
            torch.default_generator.manual_seed(next_seed(twin_kwargs.pop("generator", None)))
        results = op(*twin_args, **twin_kwargs)

    def on_device(result):
        target = originals.get(id(result))
        if target is None or target.shape != result.shape:
            target = _empty_like(result) if target is None else target.resize_(result.shape)
            on_host(target).copy_(result)
        return target

    return tree_map_only(torch.Tensor, on_device, results)
