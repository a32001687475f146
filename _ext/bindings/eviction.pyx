from libcpp.vector cimport vector

from bridge cimport Graph, as_graph, i64, raise_in_python, take_array


cdef extern from "dtr/eviction.hpp" namespace "planner::dtr" nogil:
    cdef cppclass Weights:
        double memory, time
        bint time_from_bytes

    cdef cppclass Settings:
        i64 threshold, minimum_size, unit, max_steps
        Weights weights

    vector[i64] schedule_evictions(const Graph&, const Settings&) except +raise_in_python


def schedule(
    trace, *, threshold, minimum_size, unit, max_steps, memory_factor, time_factor, time_from_bytes
):
    cdef Graph graph = as_graph(trace)
    cdef Settings settings
    settings.threshold = threshold
    settings.minimum_size = minimum_size
    settings.unit = unit
    settings.max_steps = max_steps
    settings.weights.memory = memory_factor
    settings.weights.time = time_factor
    settings.weights.time_from_bytes = time_from_bytes
    cdef vector[i64] steps
    with nogil:
        steps = schedule_evictions(graph, settings)
    return take_array(steps)
