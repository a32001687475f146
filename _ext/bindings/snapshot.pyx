from cython.operator cimport dereference, preincrement
from libcpp.map cimport map
from libcpp.memory cimport make_unique, unique_ptr
from libcpp.span cimport span
from libcpp.string cimport string
from libcpp.vector cimport vector

from bridge cimport data_of, i64, raise_in_python, take_array
from tables cimport as_columns, as_rows


cdef extern from "snapshot/recording.hpp" namespace "planner" nogil:
    cdef cppclass Segment:
        pass

    cdef cppclass Event "planner::Recording::Event":
        pass

    cdef cppclass PoolId "std::array<planner::i64, 2>":
        pass

    cdef cppclass DeviceContents:
        pass

    cdef cppclass Frame:
        string file, function
        i64 line

    cdef cppclass SnapshotContents:
        map[i64, DeviceContents] devices
        vector[Frame] frames
        vector[i64] stack_offsets, stack_frames
        vector[PoolId] pool_ids
        map[string, string] settings

    cdef cppclass SnapshotParser:
        SnapshotParser(i64 memory_limit)
        void feed(const char* data, size_t size) except +raise_in_python
        SnapshotContents finish() except +raise_in_python

    cdef cppclass Recording:
        vector[i64] size, start, end, stream, pool, address, block_size, stack, free_requested
        vector[Event] events
        vector[Segment] initial_segments
        i64 finish, unfreed_blocks, unfreed_bytes, other_contradictions

    Recording rebuild(const DeviceContents&, bint use_entries) except +raise_in_python
    vector[Segment] segments_after(span[Segment], span[Event]) except +raise_in_python


def segments_held(initial, events):
    segment_rows, event_rows = as_rows(initial), as_rows(events)
    cdef vector[Segment] held = segments_after(
        span[Segment](<Segment*>data_of(segment_rows), <size_t>len(initial.size)),
        span[Event](<Event*>data_of(event_rows), <size_t>len(events.size)),
    )
    return as_columns(held.data(), held.size(), sizeof(Segment))


cdef str decoded(const string& text):
    return text.decode("utf-8", "replace")


cdef class Snapshot:
    cdef SnapshotContents contents
    cdef readonly object devices, frames, stacks, pool_ids, settings

    def __init__(self, chunks, i64 memory_limit):
        cdef unique_ptr[SnapshotParser] parser = make_unique[SnapshotParser](memory_limit)
        cdef const char* data
        cdef size_t size
        for chunk in chunks:
            data, size = chunk, len(chunk)
            with nogil:
                parser.get().feed(data, size)
        with nogil:
            self.contents = parser.get().finish()
            parser.reset()
        self.publish()

    cdef publish(self):
        cdef SnapshotContents* found = &self.contents
        self.devices = []
        device = found.devices.begin()
        while device != found.devices.end():
            self.devices.append(dereference(device).first)
            preincrement(device)
        self.frames = [(decoded(f.file), f.line, decoded(f.function)) for f in found.frames]
        self.stacks = take_array(found.stack_offsets), take_array(found.stack_frames)
        self.pool_ids = as_columns(found.pool_ids.data(), found.pool_ids.size(), sizeof(PoolId))
        self.settings = {decoded(item.first): decoded(item.second) for item in found.settings}

    def rebuild(self, i64 device, bint use_entries):
        cdef Recording made
        with nogil:
            made = rebuild(self.contents.devices[device], use_entries)
        return {
            "buffers": {
                "size": take_array(made.size),
                "start": take_array(made.start),
                "end": take_array(made.end),
                "stream": take_array(made.stream),
                "pool": take_array(made.pool),
            },
            "blocks": (
                take_array(made.address),
                take_array(made.block_size),
                take_array(made.stack),
                take_array(made.free_requested),
            ),
            "events": as_columns(made.events.data(), made.events.size(), sizeof(Event)),
            "initial_segments": as_columns(
                made.initial_segments.data(), made.initial_segments.size(), sizeof(Segment)
            ),
            "finish": made.finish,
            "unfreed_blocks": made.unfreed_blocks,
            "unfreed_bytes": made.unfreed_bytes,
            "other_contradictions": made.other_contradictions,
        }
