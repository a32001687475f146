from libcpp.vector cimport vector

from bridge cimport (
    Column, Graph, Transfers, as_column, as_graph, i64, raise_in_python, take_array, transfers_in
)


cdef extern from "core/blocks.hpp" namespace "planner" nogil:
    cdef enum class Release:
        kAfterLastRead
        kAsRecorded

    cdef cppclass Copies:
        vector[i64] buffer, start, end

    cdef cppclass Blocks:
        vector[i64] start, end, size, offset, alignment, block_of_copy

    Copies find_copies(
        const Graph&, Column schedule, Release, Transfers, Column on_host
    ) except +raise_in_python
    Blocks join_in_place(const Graph&, const Copies&, i64 unit) except +raise_in_python
    i64 peak_bytes(const Graph&, const Copies&, i64 unit) except +raise_in_python


def peak(trace, schedule, i64 unit, bint as_recorded, transfer_table=None, on_host=None):
    cdef Graph graph = as_graph(trace)
    cdef Column steps = as_column(schedule)
    cdef Transfers transfers = transfers_in(transfer_table)
    cdef Column sources = Column() if on_host is None else as_column(on_host)
    cdef Release release = Release.kAsRecorded if as_recorded else Release.kAfterLastRead
    cdef i64 result
    with nogil:
        result = peak_bytes(graph, find_copies(graph, steps, release, transfers, sources), unit)
    return result


def copies_and_blocks(
    trace, schedule, i64 unit, bint as_recorded, transfer_table=None, on_host=None
):
    cdef Graph graph = as_graph(trace)
    cdef Column steps = as_column(schedule)
    cdef Transfers transfers = transfers_in(transfer_table)
    cdef Column sources = Column() if on_host is None else as_column(on_host)
    cdef Release release = Release.kAsRecorded if as_recorded else Release.kAfterLastRead
    cdef Copies copies
    cdef Blocks blocks
    with nogil:
        copies = find_copies(graph, steps, release, transfers, sources)
        blocks = join_in_place(graph, copies, unit)
    return (
        take_array(copies.buffer),
        take_array(copies.start),
        take_array(copies.end),
        take_array(blocks.block_of_copy),
    ), (
        take_array(blocks.start),
        take_array(blocks.end),
        take_array(blocks.size),
        take_array(blocks.offset),
        take_array(blocks.alignment),
    )
