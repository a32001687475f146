from libc.stdint cimport uint64_t as u64
from libcpp.memory cimport unique_ptr
from libcpp.vector cimport vector

from bridge cimport Column, Graph, as_column, as_graph, i64, raise_in_python, take_array


cdef extern from "recompute/storage_graph.hpp" namespace "planner" nogil:
    cdef cppclass StorageGraph:
        StorageGraph(const Graph&, i64 unit) except +raise_in_python
        vector[i64] with_views(const vector[int]& steps) except +raise_in_python
        vector[int] recorded_steps() except +raise_in_python
        vector[i64] loads(const vector[int]& steps) except +raise_in_python

    cdef cppclass Candidate:
        vector[int] steps

    vector[i64] repeat_deadlines(const Graph&) except +raise_in_python

cdef extern from "recompute/cut.hpp" namespace "planner" nogil:
    cdef cppclass Floor:
        i64 bytes, op

    Floor memory_floor(const StorageGraph&) except +raise_in_python

cdef extern from "recompute/checkpoint.hpp" namespace "planner" nogil:
    Candidate checkpoint(const StorageGraph&, i64 budget, i64 bytes) except +raise_in_python

cdef extern from "recompute/online_dtr.hpp" namespace "planner" nogil:
    cdef enum class Heuristic:
        pass

    cdef enum class Outcome "planner::OnlineRun::Outcome":
        pass

    cdef cppclass OnlinePolicy:
        Heuristic heuristic
        i64 budget, cost_limit
        u64 seed

    cdef cppclass OnlineRun:
        Outcome outcome
        i64 op
        bint sampled
        vector[i64] schedule

    OnlineRun run_online(
        const Graph&, const StorageGraph&, const OnlinePolicy&
    ) except +raise_in_python

cdef extern from "recompute/remat.hpp" namespace "planner" nogil:
    cdef cppclass RematGoal:
        i64 budget
        double effort, time_limit
        u64 seed

    vector[i64] remat(
        const Graph&, const StorageGraph&, const RematGoal&, const vector[Column]& rivals
    ) except +raise_in_python
    i64 least_reached(const StorageGraph&) except +raise_in_python
    vector[i64] adjust(const StorageGraph&, const RematGoal&, Column) except +raise_in_python

cdef extern from "joint/joint.hpp" namespace "planner" nogil:
    cdef cppclass Setting:
        Graph graph
        i64 unit, link_bytes_per_second, host_budget

    cdef cppclass Techniques:
        bint reorder, recompute
        Column sources
        i64 first_of_optimizer

    cdef cppclass Timetable:
        vector[i64] schedule, transfers, on_host
        i64 peak, cost

    cdef cppclass JointSearch:
        JointSearch(const Setting&, const Techniques&)
        vector[Timetable] search(const RematGoal&, Column start) except +raise_in_python
        Timetable adjust(int answer, const RematGoal&) except +raise_in_python
        i64 work()

cdef extern from "joint/floor.hpp" namespace "planner" nogil:
    Floor operand_floor(const Graph&, const StorageGraph&, bint) except +raise_in_python

cdef extern from "joint/eager_order.hpp" namespace "planner" nogil:
    vector[i64] eager_order(const Graph&, i64 first) except +raise_in_python


cdef RematGoal goal_of(i64 budget, double effort, double time_limit, u64 seed):
    cdef RematGoal goal
    goal.budget, goal.effort, goal.time_limit, goal.seed = budget, effort, time_limit, seed
    return goal


cdef class Scheduler:
    """Chooses schedules for one trace. Budgets are on live bytes, with sizes rounded to `unit`."""

    cdef object trace  # keeps alive what `graph` borrows
    cdef Graph graph
    cdef unique_ptr[StorageGraph] model

    def __cinit__(self, trace, i64 unit):
        self.trace = trace
        self.graph = as_graph(trace)
        with nogil:
            self.model.reset(new StorageGraph(self.graph, unit))

    def floor(self):
        cdef Floor floor
        with nogil:
            floor = memory_floor(self.model.get()[0])
        return floor.bytes, floor.op

    def operand_floor(self, bint host_sources):
        cdef Floor floor = operand_floor(self.graph, self.model.get()[0], host_sources)
        return floor.bytes, floor.op

    def eager_order(self, i64 first):
        cdef vector[i64] order = eager_order(self.graph, first)
        return take_array(order)

    def least_reached(self):
        cdef i64 peak
        with nogil:
            peak = least_reached(self.model.get()[0])
        return peak

    def recorded_loads(self):
        cdef vector[i64] loads = self.model.get().loads(self.model.get().recorded_steps())
        return take_array(loads)

    def deadlines(self):
        cdef vector[i64] deadlines = repeat_deadlines(self.graph)
        return take_array(deadlines)

    def checkpoint(self, i64 budget, i64 segment_bytes):
        cdef StorageGraph* model = self.model.get()
        cdef vector[i64] schedule
        with nogil:
            schedule = model.with_views(checkpoint(model[0], budget, segment_bytes).steps)
        return take_array(schedule)

    def online(self, i64 budget, int heuristic, i64 cost_limit, u64 seed):
        cdef OnlinePolicy policy
        cdef OnlineRun run
        policy.heuristic = <Heuristic>heuristic
        policy.budget, policy.cost_limit, policy.seed = budget, cost_limit, seed
        with nogil:
            run = run_online(self.graph, self.model.get()[0], policy)
        return <int>run.outcome, run.op, run.sampled, take_array(run.schedule)

    def remat(self, i64 budget, list rivals, double effort, double time_limit, u64 seed):
        cdef RematGoal goal = goal_of(budget, effort, time_limit, seed)
        cdef vector[Column] columns
        cdef vector[i64] schedule
        for rival in rivals:
            columns.push_back(as_column(rival))
        with nogil:
            schedule = remat(self.graph, self.model.get()[0], goal, columns)
        return take_array(schedule)

    def adjust(self, i64 budget, start, double effort, double time_limit, u64 seed):
        cdef RematGoal goal = goal_of(budget, effort, time_limit, seed)
        cdef Column steps = as_column(start)
        cdef vector[i64] schedule
        with nogil:
            schedule = adjust(self.model.get()[0], goal, steps)
        return take_array(schedule)


cdef tuple take_timetable(Timetable& found):
    return (
        take_array(found.schedule),
        take_array(found.transfers),
        take_array(found.on_host),
        found.peak,
        found.cost,
    )


cdef class JointScheduler:
    """Each answer is a schedule in any order, a table of transfers, the sources on the host, the
    peak of live bytes and the added time."""

    cdef object trace, sources  # keep alive what the search borrows
    cdef unique_ptr[JointSearch] native

    def __cinit__(
        self,
        trace,
        i64 unit,
        i64 link,
        i64 host_budget,
        *,
        bint reorder,
        bint recompute,
        sources,
        i64 first_of_optimizer,
    ):
        cdef Setting setting
        cdef Techniques techniques
        self.trace, self.sources = trace, sources
        setting.graph, setting.unit = as_graph(trace), unit
        setting.link_bytes_per_second, setting.host_budget = link, host_budget
        techniques.reorder, techniques.recompute = reorder, recompute
        techniques.sources, techniques.first_of_optimizer = as_column(sources), first_of_optimizer
        self.native.reset(new JointSearch(setting, techniques))

    def search(self, i64 budget, start, double effort, double time_limit, u64 seed):
        cdef RematGoal goal = goal_of(budget, effort, time_limit, seed)
        cdef Column steps = as_column(start)
        cdef vector[Timetable] found
        with nogil:
            found = self.native.get().search(goal, steps)
        return [take_timetable(found[i]) for i in range(found.size())]

    def adjust(self, int answer, i64 budget, double effort, double time_limit, u64 seed):
        cdef RematGoal goal = goal_of(budget, effort, time_limit, seed)
        cdef Timetable found
        with nogil:
            found = self.native.get().adjust(answer, goal)
        return take_timetable(found)

    def work(self):
        return self.native.get().work()
