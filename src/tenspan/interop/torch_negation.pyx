"""Asking whether a torch tensor is lazily negated, which its DLPack table does not say.

`x.is_neg()` releases the GIL and takes it back, at a third of an import's cost. The C++ function
behind it only reads a flag, so it is called directly where this build of torch allows that.
"""

from cpython.object cimport PyObject
from libc.stdint cimport uint8_t, uintptr_t
from posix.dlfcn cimport RTLD_NOW, dlopen, dlsym


cdef extern from "<dlfcn.h>":
    int RTLD_NOLOAD

ctypedef uint8_t (*ReadFlag)(void** tensor) noexcept

cdef bint searched = False
cdef ReadFlag read_flag = NULL


cdef inline void** cpp_tensor(object x) noexcept:
    """The `at::Tensor`, one pointer, that follows the Python object's header."""
    return <void**>(<char*><PyObject*>x + sizeof(PyObject))


cdef ReadFlag find_function(object x) except? NULL:
    cdef void* library = dlopen(b"libtorch_cpu.so", RTLD_NOW | RTLD_NOLOAD)
    if library == NULL or x._cdata != <uintptr_t>cpp_tensor(x)[0]:
        return NULL
    # The name spells out the signature: at::native::is_neg(const at::Tensor&).
    return <ReadFlag>dlsym(library, b"_ZN2at6native6is_negERKNS_6TensorE")


cdef bint is_negated(object x) except -1:
    """`x` must be a torch tensor."""
    global searched, read_flag
    if not searched:
        read_flag, searched = find_function(x), True
    return x.is_neg() if read_flag == NULL else read_flag(cpp_tensor(x))


def calls_torch_directly():
    """Whether an import has found the C++ function. Only the speed would show it otherwise."""
    return read_flag != NULL
