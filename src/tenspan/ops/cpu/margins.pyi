from typing import Any

import numpy as np
from numpy.typing import NDArray

from tenspan._core.handle import Handle
from tenspan.ops.tally import Tally

def squares(
    actual: Handle, expected: Handle
) -> tuple[NDArray[np.float64], NDArray[np.float64], Tally | None]: ...
def relative_errors(
    sums: NDArray[np.floating[Any]], floor: Any = 0.0
) -> tuple[NDArray[np.float64], int, int]: ...
