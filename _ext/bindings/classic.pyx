from libcpp.vector cimport vector

from bridge cimport Problem, as_problem, i64, raise_in_python, take_array


cdef extern from "placement/classic.hpp" namespace "planner" nogil:
    vector[i64] place_naive(const Problem&) except +raise_in_python
    vector[i64] place_sharing(const Problem&) except +raise_in_python
    vector[i64] place_first_fit(const Problem&) except +raise_in_python


def naive(blocks):
    cdef Problem problem = as_problem(blocks)
    cdef vector[i64] offsets
    with nogil:
        offsets = place_naive(problem)
    return take_array(offsets)


def sharing(blocks):
    cdef Problem problem = as_problem(blocks)
    cdef vector[i64] offsets
    with nogil:
        offsets = place_sharing(problem)
    return take_array(offsets)


def first_fit(blocks):
    cdef Problem problem = as_problem(blocks)
    cdef vector[i64] offsets
    with nogil:
        offsets = place_first_fit(problem)
    return take_array(offsets)
