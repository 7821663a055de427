cdef bint is_negated(object x) except -1
