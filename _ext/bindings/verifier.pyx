from bridge cimport Graph, PlanView, as_graph, as_plan_view, i64, raise_in_python


cdef extern from "verify/verifier.hpp" namespace "planner" nogil:
    cdef cppclass Fault:
        const char* rule
        i64 buffer, step, other

    cdef cppclass Verdict:
        Fault fault
        i64 live_bytes, recompute_cost, recomputed_ops, stall_cost, host_bytes

    Verdict verify(const Graph&, const PlanView&) except +raise_in_python


def check(trace, plan):
    cdef Graph graph = as_graph(trace)
    cdef PlanView view = as_plan_view(plan)
    cdef Verdict verdict
    with nogil:
        verdict = verify(graph, view)
    cdef Fault fault = verdict.fault
    return (
        (fault.rule.decode(), fault.buffer, fault.step, fault.other) if fault.rule else None,
        (
            verdict.live_bytes,
            verdict.recompute_cost,
            verdict.recomputed_ops,
            verdict.stall_cost,
            verdict.host_bytes,
        ),
    )
