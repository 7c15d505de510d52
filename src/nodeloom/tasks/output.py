"""The base class of what tasks return, and recording the run that produces it."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict
from numbers import Real
from os import PathLike
from typing import Any, TypeVar

from nodeloom.config import Method, RunOptions
from nodeloom.graph import Graph
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics, format_account, format_warnings
from nodeloom.runtime.events import RunLog
from nodeloom.runtime.global_state import use_default_error_state


class TaskOutput(ABC):
    log: RunLog | None = None
    metrics: dict[str, Any]
    diagnostics: Diagnostics

    @abstractmethod
    def attach_log(self, log: RunLog) -> None:
        """Keep the log of the run that produced this output, for `report`."""

    @property
    def account(self) -> str:
        """The diagnostics on one line: what was used, chosen and left out."""
        return format_account(self.diagnostics)

    @property
    def warnings(self) -> list[str]:
        """The diagnostics that need attention, a sentence each."""
        return format_warnings(self.diagnostics)

    def report(self, path: str | PathLike[str]) -> None:
        """Write one HTML page that works offline, with the metrics, an embedding plot, training curves and settings.

        Args:
            path: The file to write, ending in `.html`.

        Raises:
            InputError: If `path` cannot be written.
        """
        from nodeloom.reporting.page import write_report

        with use_default_error_state():
            write_report(self, path)


Output = TypeVar("Output", bound=TaskOutput)


def record_run(
    name: str, function: Callable[[RunContext], Output], graph: Graph, options: RunOptions, arguments: dict[str, Any]
) -> Output:
    """Call `function` in a new context. `name` and `arguments` describe the public call, for the report."""
    arguments = {key: describe_argument(value) for key, value in (arguments | asdict(options)).items()}
    log = RunLog(name, arguments, graph)
    start_time = time.perf_counter()
    with use_default_error_state(), RunContext(**asdict(options), log=log).own_threads() as context, context.activate():
        output = function(context)
    log.seconds = time.perf_counter() - start_time
    if smoothness := log.get_smoothness():
        output.metrics["smoothness"] = smoothness._asdict()
    output.diagnostics += tuple(dict.fromkeys(log.get_events(Diagnostic)))  # those about the run, not the model
    output.attach_log(log)
    return output


def describe_argument(value: object) -> object:
    return value if isinstance(value, Method | Real | str | PathLike | None) else ...
