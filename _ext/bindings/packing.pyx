from libcpp.vector cimport vector

from bridge cimport Problem, as_problem, i64, raise_in_python, take_array


cdef extern from "pack/pack.hpp" namespace "planner" nogil:
    cdef cppclass PackGoal:
        i64 target
        double effort, time_limit

    cdef cppclass Packing:
        vector[i64] offsets
        bint optimal()

    Packing pack_problem "planner::pack"(const Problem&, const PackGoal&) except +raise_in_python
    vector[i64] place_greedy_by_size(const Problem&, double) except +raise_in_python
    vector[i64] find_fixed_clash(const Problem&) except +raise_in_python


def pack(blocks, i64 target, double effort, double time_limit):
    cdef Problem problem = as_problem(blocks)
    cdef PackGoal goal
    cdef Packing packing
    goal.target, goal.effort, goal.time_limit = target, effort, time_limit
    with nogil:
        packing = pack_problem(problem, goal)
    return take_array(packing.offsets), packing.optimal()


def greedy_by_size(blocks, double effort):
    cdef Problem problem = as_problem(blocks)
    cdef vector[i64] offsets
    with nogil:
        offsets = place_greedy_by_size(problem, effort)
    return take_array(offsets)


def fixed_clash(blocks):
    cdef Problem problem = as_problem(blocks)
    cdef vector[i64] pair
    with nogil:
        pair = find_fixed_clash(problem)
    return take_array(pair)
