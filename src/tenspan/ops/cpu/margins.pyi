import numpy as np
from numpy.typing import NDArray

from tenspan._core.handle import Handle

def squares(
    actual: Handle, expected: Handle
) -> tuple[NDArray[np.float64], NDArray[np.float64]]: ...
