# Vectors of structs that hold only int64 values, to and from NumPy tables.

from libc.string cimport memcpy

from bridge cimport data_of


cdef inline object as_columns(const void* rows, size_t count, size_t row_bytes):
    """One array for each field of the struct."""
    import numpy
    values = numpy.empty(count * row_bytes // 8, numpy.int64)
    if count:
        memcpy(data_of(values), rows, count * row_bytes)
    return tuple(values.reshape(count, row_bytes // 8).T.copy())


cdef inline object as_rows(columns):
    """One flat array, laid out as the structs are."""
    import numpy
    return numpy.stack(columns, axis=1, dtype=numpy.int64).ravel()
