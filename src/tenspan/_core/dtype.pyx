"""Element types, and their names in other libraries."""

cimport cython

import numpy as np

cdef enum:
    DLPACK_CODES = 18

cdef dict by_spec = {}
cdef list by_dlpack_code = [None] * (DLPACK_CODES << 8)


@cython.no_gc
@cython.final
cdef class DType:
    """An element type, such as `tenspan.bfloat16`. There is one object for each.

    It has a `name`, a width in `bits`, and its ONNX code, `onnx`.
    """

    def __init__(self, *arguments, **options):
        raise TypeError("dtypes cannot be created: use one such as tenspan.float32")

    def __repr__(self):
        return f"tenspan.{self.name}"

    def __str__(self):
        return self.name

    def __reduce__(self):
        return as_dtype, (self.name,)

    @property
    def _numpy(self):
        return self.as_numpy()

    cdef object as_numpy(self):
        if self.numpy_dtype is None:
            import ml_dtypes  # slow to import, so only on first need
            self.numpy_dtype = np.dtype(getattr(ml_dtypes, self.name))
        return self.numpy_dtype


cdef int define(str name, str category, int bits, int onnx, int code, bytes format) except -1:
    cdef DType dtype = DType.__new__(DType)
    dtype.name = name
    dtype._category = category
    dtype.bits = bits
    dtype.onnx = onnx
    dtype.dlpack_code = code
    dtype.buffer_format = format
    dtype._in_numpy = format is not None
    if dtype._in_numpy:
        dtype.numpy_dtype = np.dtype(name)
    by_spec[name] = by_dlpack_code[code << 8 | bits] = globals()[name] = dtype
    return 0


#      name, category, bits, ONNX code, DLPack code, buffer format
define("bool", "bool", 8, 9, 6, b"?")
define("int4", "int", 4, 22, 0, None)
define("int8", "int", 8, 3, 0, b"b")
define("int16", "int", 16, 5, 0, b"h")
define("int32", "int", 32, 6, 0, b"i")
define("int64", "int", 64, 7, 0, b"l")
define("uint4", "uint", 4, 21, 1, None)
define("uint8", "uint", 8, 2, 1, b"B")
define("uint16", "uint", 16, 4, 1, b"H")
define("uint32", "uint", 32, 12, 1, b"I")
define("uint64", "uint", 64, 13, 1, b"L")
define("float4_e2m1fn", "float", 4, 23, 17, None)
define("float8_e4m3fn", "float", 8, 17, 10, None)
define("float8_e4m3fnuz", "float", 8, 18, 11, None)
define("float8_e5m2", "float", 8, 19, 12, None)
define("float8_e5m2fnuz", "float", 8, 20, 13, None)
define("float8_e8m0fnu", "float", 8, 24, 14, None)
define("bfloat16", "float", 16, 16, 4, None)
define("float16", "float", 16, 10, 2, b"e")
define("float32", "float", 32, 1, 2, b"f")
define("float64", "float", 64, 11, 2, b"d")
define("complex64", "complex", 64, 14, 5, b"Zf")
define("complex128", "complex", 128, 15, 5, b"Zd")

ALL = tuple(by_spec.values())
by_spec["float4_e2m1fn_x2"] = by_spec["float4_e2m1fn"]  # torch names it by the pair


cpdef DType as_dtype(object spec):
    """The dtype meant by a name, or by a tenspan, NumPy, ml_dtypes or torch dtype."""
    if type(spec) is DType and (<DType>spec).bits:
        return <DType>spec
    return named_dtype(spec)


cdef DType named_dtype(object spec):
    cdef DType dtype = None
    try:
        dtype = by_spec.get(spec)
        if dtype is None and spec is not None:
            if type(spec).__module__ == "torch":
                dtype = by_spec.get(str(spec).removeprefix("torch."))
            else:
                dtype = from_numpy_dtype(np.dtype(spec))
    except (TypeError, ValueError, SyntaxError, Warning):  # all of which NumPy's parser raises
        pass
    if dtype is None:
        names = ", ".join([known.name for known in ALL])
        raise TypeError(f"tenspan has no dtype {spec!r}; use one of {names}")
    if not isinstance(spec, np.generic):  # a scalar names its type, but equals other numbers
        by_spec[spec] = dtype
    return dtype


cpdef DType from_numpy_dtype(object dtype):
    """The same type as this NumPy dtype, or None."""
    return by_spec.get(dtype.name) if dtype.isnative else None


cdef DType from_dlpack_code(int code, int bits):
    """Both are bytes."""
    return <DType>by_dlpack_code[code << 8 | bits] if code < DLPACK_CODES else None
