# Conversions between Python's columnar objects and their C++ views. A view borrows: the object
# that it came from must outlive it.

from cpython.buffer cimport PyBUF_RECORDS_RO, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t as i64
from libc.string cimport memcpy
from libcpp.vector cimport vector


cdef extern from "bindings/python_errors.hpp" namespace "planner":
    void raise_in_python()

cdef extern from "core/blocks.hpp" namespace "planner" nogil:
    cdef cppclass Column:
        Column()
        Column(const i64* data, i64 size, i64 stride)

    cdef cppclass Lists:
        const i64* offsets
        const i64* values

    cdef cppclass Graph:
        Column size, start, end, storage, producer, overwrites, offset, alignment, external, keep
        Lists inputs, outputs, updates
        Column cost, recomputable, repeat_skips_updates, random

    cdef cppclass Transfers:
        pass

    Transfers as_transfers(const i64* fields, i64 count)

    cdef cppclass PlanView:
        Column schedule, buffer, start, end, offset, on_host
        i64 peak_bytes, alignment, version, link_bytes_per_second
        Transfers transfers

    cdef cppclass Problem:
        Column start, end, size, offset, alignment


cdef inline i64* data_of(array) except? NULL:
    cdef Py_buffer view
    if array.ndim != 1 or array.dtype != "int64":
        raise TypeError("expected a one-dimensional int64 array")
    PyObject_GetBuffer(array, &view, PyBUF_RECORDS_RO)
    cdef i64* data = <i64*>view.buf
    PyBuffer_Release(&view)
    return data


cdef inline Column as_column(array) except *:
    return Column(data_of(array), len(array), array.strides[0] // 8)


cdef inline Lists as_lists(lists) except *:
    cdef Lists view
    view.offsets = data_of(lists.offsets)
    view.values = data_of(lists.values)
    return view


cdef inline Graph as_graph(trace) except *:
    cdef Graph graph
    buffers, ops = trace.buffers, trace.ops
    graph.size = as_column(buffers.size)
    graph.start = as_column(buffers.start)
    graph.end = as_column(buffers.end)
    graph.storage = as_column(trace.storage)
    graph.producer = as_column(trace.producer)
    graph.overwrites = as_column(buffers.overwrites)
    graph.offset = as_column(buffers.offset)
    graph.alignment = as_column(buffers.alignment)
    graph.external = as_column(buffers.external)
    graph.keep = as_column(buffers.keep)
    graph.inputs = as_lists(ops.inputs)
    graph.outputs = as_lists(ops.outputs)
    graph.updates = as_lists(ops.updates.each_sorted)
    graph.cost = as_column(ops.cost)
    graph.recomputable = as_column(ops.recomputable)
    graph.repeat_skips_updates = as_column(ops.repeat_skips_updates)
    graph.random = as_column(ops.random)
    return graph


cdef inline Transfers transfers_in(table) except *:
    cdef Transfers none
    return none if table is None else as_transfers(data_of(table), len(table))


cdef inline PlanView as_plan_view(plan) except *:
    cdef PlanView view
    view.schedule = as_column(plan.schedule)
    view.buffer = as_column(plan.buffer)
    view.start = as_column(plan.start)
    view.end = as_column(plan.end)
    view.offset = as_column(plan.offset)
    view.peak_bytes = plan.peak_bytes
    view.alignment = plan.alignment
    view.version = plan.version
    view.transfers = transfers_in(plan.transfer_table)
    view.on_host = as_column(plan.on_host_rows)
    view.link_bytes_per_second = plan.link_bytes_per_second or 0
    return view


cdef inline Problem as_problem(blocks) except *:
    cdef Problem problem
    problem.start = as_column(blocks.start)
    problem.end = as_column(blocks.end)
    problem.size = as_column(blocks.size)
    problem.offset = as_column(blocks.offset)
    problem.alignment = as_column(blocks.alignment)
    return problem


cdef inline object take_array(vector[i64]& values):
    """Move the values into a NumPy array, freeing the vector."""
    import numpy
    cdef vector[i64] taken
    taken.swap(values)
    array = numpy.empty(taken.size(), numpy.int64)
    if not taken.empty():
        memcpy(data_of(array), taken.data(), taken.size() * sizeof(i64))
    return array
