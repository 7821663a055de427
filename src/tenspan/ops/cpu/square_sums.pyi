import numpy as np

from tenspan._core.handle import Handle

def square_sums(actual: Handle, expected: Handle) -> tuple[np.ndarray, np.ndarray]: ...
