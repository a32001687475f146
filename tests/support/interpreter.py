"""Runs a trace's operators on real numbers, from nothing but its shapes, strides and arguments."""

import torch

from planner.passes.editing import Draft


def evaluate(trace, sources):
    """The tensors that the trace keeps or updates, by id. `sources` has one for each source.

    An output that `overwrites` is written over its input, so a wrong claim gives wrong numbers.
    """
    draft = Draft(trace)
    memory = {name: tensor.detach().clone().untyped_storage() for name, tensor in sources.items()}

    def tensor(name):
        buffer = draft.buffers[name]
        dtype = getattr(torch, buffer.dtype)
        strides = buffer.strides or torch.empty(buffer.shape, device="meta").stride()
        storage, offset = memory[draft.storage(name).id], buffer.view_offset // dtype.itemsize
        return torch.empty(0, dtype=dtype).set_(storage, offset, buffer.shape, strides)

    def argument(value, op):
        if isinstance(value, dict):
            return tensor(op.inputs[value["input"]])
        if isinstance(value, list):
            return [argument(item, op) for item in value]
        if isinstance(value, str) and value.startswith("torch."):
            return getattr(torch, value.removeprefix("torch."))
        return torch.device(value) if value == "cpu" else value

    for op in draft.ops:
        made = [draft.buffers[name] for name in op.outputs]
        if all(buffer.view_of for buffer in made) and not op.updates:
            continue
        function = getattr(getattr(torch.ops.aten, op.name), op.overload or "default")
        results = function(**{name: argument(value, op) for name, value in op.arguments.items()})
        results = results if isinstance(results, tuple | list) else [results]
        made = [buffer for buffer in made if buffer.kind != "workspace" and not buffer.view_of]
        if op.name.endswith("_"):
            memory |= {b.id: memory.pop(draft.storage(b.overwrites).id) for b in made}
            continue
        for buffer, result in zip(made, [r for r in results if r is not None], strict=True):
            views = [name for name in op.outputs if draft.buffers[name].view_of == buffer.id]
            if views:  # the result is only a part of its storage
                memory[buffer.id] = torch.UntypedStorage(buffer.size).fill_(0)
                tensor(views[0]).copy_(result)
                continue
            assert result.nbytes <= buffer.size and str(result.dtype) == f"torch.{buffer.dtype}"
            assert result.shape == buffer.shape or op.name == "cat", op
            if buffer.overwrites:
                memory[buffer.id] = memory.pop(draft.storage(buffer.overwrites).id)
            else:
                memory[buffer.id] = torch.UntypedStorage(buffer.size)
            if result.shape == buffer.shape:
                tensor(buffer.id).copy_(result)
            else:  # parts, end to end
                tensor(buffer.id).as_strided(result.shape, (1,)).copy_(result)
    updated = {draft.storage_id(name) for op in draft.ops for name in op.updates}
    return {name: tensor(name) for name in draft.kept | updated}


def random_sources(trace):
    """Small positive numbers serve as weights, moments, step counts and labels alike."""
    draft, generator = Draft(trace), torch.Generator().manual_seed(0)
    sources = {}
    for name, buffer in draft.buffers.items():
        if buffer.view_of is None and name not in draft.producer:
            dtype = getattr(torch, buffer.dtype)
            values = torch.rand(buffer.size // dtype.itemsize, generator=generator)
            sources[name] = (values / 4 + 0.01 if dtype.is_floating_point else values * 9).to(dtype)
    return sources


def sources_by_shape(trace, tensors):
    """Matches tensors, which must differ in shape or type, to the trace's sources."""
    draft = Draft(trace)
    known = {(tuple(t.shape), str(t.dtype).removeprefix("torch.")): t for t in tensors}
    assert len(known) == len(tensors)
    return {
        name: known[buffer.shape, buffer.dtype]
        for name, buffer in draft.buffers.items()
        if buffer.view_of is None and name not in draft.producer
    }
