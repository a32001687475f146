from libcpp.vector cimport vector

from bridge cimport Problem, as_problem, i64, raise_in_python, take_array


cdef extern from "placement/pool_stack.hpp" namespace "planner" nogil:
    vector[i64] place_pool_stack(const Problem&) except +raise_in_python


def place(blocks):
    cdef Problem problem = as_problem(blocks)
    cdef vector[i64] offsets
    with nogil:
        offsets = place_pool_stack(problem)
    return take_array(offsets)
