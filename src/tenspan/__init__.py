"""The memory layer under an inference engine. Only the names in `__all__` are public."""

from tenspan._core.allocate import empty
from tenspan._core.blob import from_blob
from tenspan._core.device import Device, device_of
from tenspan._core.driver import device_count
from tenspan._core.dtype import (
    DType,
    bfloat16,
    bool,
    complex64,
    complex128,
    float4_e2m1fn,
    float8_e4m3fn,
    float8_e4m3fnuz,
    float8_e5m2,
    float8_e5m2fnuz,
    float8_e8m0fnu,
    float16,
    float32,
    float64,
    int4,
    int8,
    int16,
    int32,
    int64,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tenspan._core.errors import CapacityError, DeviceError, FormatError, OutOfMemoryError
from tenspan._core.threads import get_num_threads, set_num_threads
from tenspan.cuda.stream import Event, Stream
from tenspan.cuda.timer import Timer
from tenspan.distributed.compare import compare_sharded
from tenspan.distributed.report import ShardedComparison
from tenspan.functions import (
    attach,
    compare,
    compare_logits,
    copy_blocks,
    data_ptr,
    full,
    pin,
    share,
    unshare,
    zeros,
)
from tenspan.interop.intake import asarray, from_dlpack
from tenspan.io.files import load, save
from tenspan.io.mapping import TensorFile
from tenspan.memory.pools import MemoryStats, Pool, memory_stats, trim
from tenspan.memory.tracking import track_allocations
from tenspan.methods.converting import pow
from tenspan.ops.comparison.report import Comparison, LogitsComparison
from tenspan.tensor import Tensor, TorchView

__version__ = "0.1.0"

__all__ = [
    "CapacityError",
    "Comparison",
    "DType",
    "Device",
    "DeviceError",
    "Event",
    "FormatError",
    "LogitsComparison",
    "MemoryStats",
    "OutOfMemoryError",
    "Pool",
    "ShardedComparison",
    "Stream",
    "Tensor",
    "TensorFile",
    "Timer",
    "TorchView",
    "asarray",
    "attach",
    "bfloat16",
    "bool",
    "compare",
    "compare_logits",
    "compare_sharded",
    "complex64",
    "complex128",
    "copy_blocks",
    "data_ptr",
    "device_count",
    "device_of",
    "empty",
    "float4_e2m1fn",
    "float8_e4m3fn",
    "float8_e4m3fnuz",
    "float8_e5m2",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float16",
    "float32",
    "float64",
    "from_blob",
    "from_dlpack",
    "full",
    "get_num_threads",
    "int4",
    "int8",
    "int16",
    "int32",
    "int64",
    "load",
    "memory_stats",
    "pin",
    "pow",
    "save",
    "set_num_threads",
    "share",
    "track_allocations",
    "trim",
    "uint4",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "unshare",
    "zeros",
]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]  # not the private modules that importing them binds
