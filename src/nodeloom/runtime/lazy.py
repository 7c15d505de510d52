"""`Lazy`: a value that is computed at most once, on first use."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

Value = TypeVar("Value")


class Lazy(Generic[Value]):
    """Each instance has its own lock. In Python 3.11, `cached_property` has one for all instances of a class."""

    def __init__(self, compute: Callable[[], Value]) -> None:
        self._compute: Callable[[], Value] | None = compute
        self._lock = threading.Lock()
        self._value: Value

    @property
    def is_computed(self) -> bool:
        return self._compute is None

    def get(self) -> Value:
        """Return the value. If `compute` raises an exception, the next call tries again."""
        if self._compute is not None:
            with self._lock:
                if self._compute is not None:
                    self._value = self._compute()
                    self._compute = None  # which frees the closure
        return self._value
