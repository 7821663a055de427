from collections.abc import Iterable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tenspan._core.handle import Handle
from tenspan.ops.tally import Tally

_Squares: TypeAlias = tuple[NDArray[np.float64], NDArray[np.float64], Tally | None]

def squares(actual: Handle, expected: Handle) -> _Squares: ...
def squares_of_each(pairs: Iterable[tuple[Handle, Handle]]) -> list[_Squares]: ...
