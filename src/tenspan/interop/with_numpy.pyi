from typing import Any

import numpy as np

from tenspan._core.handle import Handle

def to_numpy(self: Handle, *, copy: bool = False, stream: object = None) -> np.ndarray: ...
def as_array(self: Handle, dtype: Any = None, copy: bool | None = None) -> np.ndarray: ...
