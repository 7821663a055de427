"""Arrays for `diff`, and its verdict on one pair of them."""

import ml_dtypes
import numpy as np

from tenspan.testing import diff

BFLOAT16 = ml_dtypes.bfloat16


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def one(expected, actual, **options):
    (tensor,) = diff(expected, actual, **options).tensors
    return tensor
