"""The exceptions that tenspan adds to Python's own."""


class DeviceError(RuntimeError):
    """A GPU, its driver or the CUDA extra is missing, or the driver refused a call."""


class CapacityError(ValueError):
    """A tensor cannot grow to the size asked for."""


class CopyRefusedError(BufferError, ValueError):
    """`copy=False` forbade a copy. NumPy's callers expect a `ValueError` for that."""


class UnknownDTypeError(BufferError, TypeError):
    """An array cannot be imported, because tenspan has no dtype for its elements."""


class FormatError(ValueError):
    """A file is broken, or is not what its name says."""


class OutOfMemoryError(MemoryError):
    """An allocation does not fit in the device's memory or under its pool's limit."""
