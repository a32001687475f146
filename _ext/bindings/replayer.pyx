from libcpp.vector cimport vector

from bridge cimport Graph, PlanView, as_graph, as_plan_view, i64, raise_in_python, take_array


cdef extern from "replay/replay.hpp" namespace "planner" nogil:
    cdef cppclass Failure:
        const char* cause
        i64 buffer, step

    Failure replay_on_host(const Graph&, const PlanView&, bint compact) except +raise_in_python
    Failure write_program(
        const Graph&, const PlanView&, bint compact, vector[i64]& fields
    ) except +raise_in_python


cdef object as_tuple(const Failure& failure):
    return (failure.cause.decode(), failure.buffer, failure.step) if failure.cause else None


def run_on_host(trace, plan, bint compact):
    cdef Graph graph = as_graph(trace)
    cdef PlanView view = as_plan_view(plan)
    cdef Failure failure
    with nogil:
        failure = replay_on_host(graph, view, compact)
    return as_tuple(failure)


def program(trace, plan, bint compact):
    cdef Graph graph = as_graph(trace)
    cdef PlanView view = as_plan_view(plan)
    cdef vector[i64] fields
    cdef Failure failure
    with nogil:
        failure = write_program(graph, view, compact, fields)
    return as_tuple(failure), take_array(fields)
