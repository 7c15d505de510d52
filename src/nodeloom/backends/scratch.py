"""Scratch arrays with a row per node, kept for each thread, since zeroing a new one would dominate a small query."""

import threading
from typing import Any

import numpy as np

from nodeloom.backends.array_types import AnyArray

GROWTH_DIVISOR = 8  # spare rows, so that a graph that gains a few nodes needs no new array
_arrays = threading.local()


def get_scratch_array(name: str, shape: tuple[int, ...], dtype: Any) -> AnyArray:
    """Return the calling thread's array `name`, initially zero. A kernel that needs zeros must restore them."""
    array = getattr(_arrays, name, None)
    if array is None or len(array) < shape[0]:
        array = np.zeros((shape[0] + shape[0] // GROWTH_DIVISOR, *shape[1:]), dtype)
        setattr(_arrays, name, array)
    return array[: shape[0]]
