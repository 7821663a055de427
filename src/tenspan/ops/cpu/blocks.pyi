import numpy as np
from numpy.typing import NDArray

def copy_blocks(
    starts: NDArray[np.int64], axes: NDArray[np.int64], run: int, uncached: bool
) -> None: ...
