"""`SharedFeatures`: label-independent work that the targets of one run compute once."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

Value = TypeVar("Value")


@dataclass(eq=False)
class SharedFeatures:
    """A cache for one graph. A key must hold whatever else its value depends on, such as the training rows."""

    target_count: int = 1  # among which a task divides its work budget
    values: dict[Hashable, Any] = field(default_factory=dict)

    def get_or_compute(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if self.target_count == 1:  # nothing would be reused, and keeping it costs memory
            return compute()
        if key not in self.values:
            self.values[key] = compute()
        return cast(Value, self.values[key])
