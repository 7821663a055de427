import builtins
from typing import Any, final

import numpy as np

@final
class DType:
    def __init__(self, *args: object, **kwargs: object) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def bits(self) -> int: ...
    @property
    def onnx(self) -> int: ...
    @property
    def _category(self) -> str: ...
    @property
    def _in_numpy(self) -> builtins.bool: ...
    @property
    def _numpy(self) -> np.dtype[Any]: ...

ALL: tuple[DType, ...]
bool: DType
int4: DType
int8: DType
int16: DType
int32: DType
int64: DType
uint4: DType
uint8: DType
uint16: DType
uint32: DType
uint64: DType
float4_e2m1fn: DType
float8_e4m3fn: DType
float8_e4m3fnuz: DType
float8_e5m2: DType
float8_e5m2fnuz: DType
float8_e8m0fnu: DType
bfloat16: DType
float16: DType
float32: DType
float64: DType
complex64: DType
complex128: DType

def as_dtype(spec: object) -> DType: ...
def from_numpy_dtype(dtype: np.dtype[Any]) -> DType | None: ...
