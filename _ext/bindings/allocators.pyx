from libcpp.vector cimport vector

from bridge cimport Column, as_column, i64, raise_in_python, take_array
from tables cimport as_columns


cdef extern from "allocators/models.hpp" namespace "planner" nogil:
    cdef cppclass CacheNames:
        Column stream, pool

    cdef cppclass Requests:
        Column size, start, end, cache, driver_address, driver_size, free_requested, retried

    cdef cppclass Commands:
        Column time, kind, cache, size, address

    cdef cppclass Seed:
        Column segment_address, segment_size, segment_cache, segment_small, segment_expandable
        Column segment_order, block_request, block_address, block_size

    cdef cppclass Workload:
        CacheNames caches
        Requests requests
        Column order
        Commands commands
        Seed seed

    cdef cppclass Limits:
        i64 capacity, allowed

    cdef cppclass TorchSettings:
        i64 max_split_size, max_non_split_rounding, large_segment_size
        double garbage_collection_threshold
        bint expandable_segments, throw_on_oom, ties_by_creation
        vector[i64] divisions

    cdef enum class Detail:
        pass

    cdef cppclass Event "planner::Recording::Event":
        pass

    cdef cppclass Outcome:
        i64 peak_reserved, failure_time, failure_size, retries, most_admitted, least_refused
        vector[i64] address, block_size
        vector[Event] events

    vector[i64] order_requests(const Requests&) except +raise_in_python
    i64 round_request(i64 size, const TorchSettings&)
    Outcome simulate_torch(
        const Workload&, const TorchSettings&, Limits, Detail
    ) except +raise_in_python
    Outcome simulate_cupy(const Workload&, Limits, Detail) except +raise_in_python


cdef Requests as_requests(given) except *:
    cdef Requests view
    view.size = as_column(given.size)
    view.start = as_column(given.start)
    view.end = as_column(given.end)
    view.cache = as_column(given.cache)
    view.driver_address = as_column(given.driver_address)
    view.driver_size = as_column(given.driver_size)
    view.free_requested = as_column(given.free_requested)
    view.retried = as_column(given.retried)
    return view


cdef Commands as_commands(given) except *:
    cdef Commands view
    view.time = as_column(given.time)
    view.kind = as_column(given.kind)
    view.cache = as_column(given.cache)
    view.size = as_column(given.size)
    view.address = as_column(given.address)
    return view


cdef Seed as_seed(given) except *:
    cdef Seed view
    view.segment_address = as_column(given.segment_address)
    view.segment_size = as_column(given.segment_size)
    view.segment_cache = as_column(given.segment_cache)
    view.segment_small = as_column(given.segment_small)
    view.segment_expandable = as_column(given.segment_expandable)
    view.segment_order = as_column(given.segment_order)
    view.block_request = as_column(given.block_request)
    view.block_address = as_column(given.block_address)
    view.block_size = as_column(given.block_size)
    return view


cdef Workload as_workload(given) except *:
    cdef Workload view
    view.caches.stream = as_column(given.caches.stream)
    view.caches.pool = as_column(given.caches.pool)
    view.requests = as_requests(given.requests)
    view.order = as_column(given.order)
    view.commands = as_commands(given.commands)
    view.seed = as_seed(given.seed)
    return view


cdef TorchSettings as_settings(given) except *:
    cdef TorchSettings settings
    settings.max_split_size = given.max_split_size
    settings.max_non_split_rounding = given.max_non_split_rounding_mb << 20
    settings.large_segment_size = given.large_segment_size_mb << 20
    settings.garbage_collection_threshold = given.garbage_collection_threshold
    settings.expandable_segments = given.expandable_segments
    settings.throw_on_oom = given.throw_on_cudamalloc_oom
    settings.divisions = given.roundup_power2_divisions
    return settings


cdef Limits as_limits(given) except *:
    cdef Limits limits
    limits.capacity, limits.allowed = given
    return limits


cdef tuple as_tuple(Outcome& outcome):
    return (
        outcome.peak_reserved,
        outcome.failure_time,
        outcome.failure_size,
        outcome.retries,
        outcome.most_admitted,
        outcome.least_refused,
        take_array(outcome.address),
        take_array(outcome.block_size),
        as_columns(outcome.events.data(), outcome.events.size(), sizeof(Event)),
    )


def order(requests):
    cdef Requests view = as_requests(requests)
    cdef vector[i64] codes
    with nogil:
        codes = order_requests(view)
    return take_array(codes)


def rounded(sizes, settings):
    cdef TorchSettings rules = as_settings(settings)
    cdef vector[i64] result
    for size in sizes.tolist():
        result.push_back(round_request(size, rules))
    return take_array(result)


def torch(workload, settings, bint ties_by_creation, limits, int detail):
    cdef Workload view = as_workload(workload)
    cdef TorchSettings rules = as_settings(settings)
    cdef Limits bounds = as_limits(limits)
    cdef Outcome outcome
    rules.ties_by_creation = ties_by_creation
    with nogil:
        outcome = simulate_torch(view, rules, bounds, <Detail>detail)
    return as_tuple(outcome)


def cupy(workload, limits, int detail):
    cdef Workload view = as_workload(workload)
    cdef Limits bounds = as_limits(limits)
    cdef Outcome outcome
    with nogil:
        outcome = simulate_cupy(view, bounds, <Detail>detail)
    return as_tuple(outcome)
