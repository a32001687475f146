"""The log of what each stream was asked to do. native/log.hpp has the same layout."""

import ctypes
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import torch

from tests.stand_in import runtime

Kind = IntEnum("Kind", "read write record wait sync_event sync_stream sync_device", start=0)


class Entry(NamedTuple):
    kind: Kind
    stream: int
    subject: int  # an address or an event
    size: int
    label: str  # "fetch", "send", "copy", "fill", or a kernel's name


_Row = ctypes.c_uint64 * len(Entry._fields)
_labels = {name: number for number, name in enumerate(["", "fetch", "send", "copy", "fill"])}
is_kept = False


@contextmanager
def kept():
    """Gives a list, which holds the entries once the block has ended."""
    global is_kept
    if is_kept:
        raise RuntimeError("the log is being kept already")
    entries, is_kept = [], True
    runtime.library.stand_in_start_log()
    try:
        yield entries
    finally:
        is_kept = False
        rows, names = ctypes.POINTER(_Row)(), list(_labels)
        count = runtime.library.stand_in_stop_log(ctypes.byref(rows))
        entries += [Entry(Kind(row[0]), *row[1:4], names[row[4]]) for row in rows[:count]]


def note_kernel(name, reads, writes, stream=None):
    """Notes the operands of a launch, each once, from its first byte to its last."""
    stream = torch._C._cuda_getCurrentRawStream(0) if stream is None else stream
    label = _labels.setdefault(name, len(_labels))
    written = set(map(id, writes))
    reads = [tensor for tensor in reads if id(tensor) not in written]
    for kind, operands in ((Kind.read, reads), (Kind.write, writes)):
        for tensor in operands:
            if isinstance(tensor, torch.Tensor) and tensor.is_cuda and tensor.numel():
                last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
                size = (last + 1) * tensor.itemsize
                runtime.library.stand_in_note(_Row(kind, stream, tensor.data_ptr(), size, label))
