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


def pack(blocks, i64 target, double effort, double time_limit):
    cdef Problem problem = as_problem(blocks)
    cdef PackGoal goal
    cdef Packing packing
    goal.target, goal.effort, goal.time_limit = target, effort, time_limit
    with nogil:
        packing = pack_problem(problem, goal)
    return take_array(packing.offsets), packing.optimal()
