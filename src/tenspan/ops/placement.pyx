"""Which processor works on a set of tensors."""


def runs_on_gpu(*tensors):
    cdef unsigned kinds = 0
    for t in tensors:
        kinds |= kind_bit(<Handle?>t)
    return gpu_takes(kinds)
