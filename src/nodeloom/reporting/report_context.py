"""`ReportContext`: a task's output with its log and model, and the settings and command that reproduce it."""

import shlex
from dataclasses import dataclass
from numbers import Real
from os import PathLike, fspath
from typing import Any, Self

from nodeloom.config import GNN, Method, RunOptions, format_flag
from nodeloom.config.errors import InputError
from nodeloom.config.methods import format_option_value
from nodeloom.runtime.events import RunLog
from nodeloom.runtime.formatting import format_cell
from nodeloom.runtime.resources import count_cores
from nodeloom.tasks.embedding import Embedding
from nodeloom.tasks.model import Model
from nodeloom.tasks.output import TaskOutput
from nodeloom.tasks.result import Result


@dataclass(frozen=True)
class ReportContext:
    output: Result | Embedding
    log: RunLog
    model: Model
    options: RunOptions

    @classmethod
    def from_output(cls, output: TaskOutput) -> Self:
        if not isinstance(output, Result | Embedding) or output.log is None or output.model is None:
            raise InputError("Only the result of a task or of predict has a report. Use this one's table and summary.")
        return cls(output, output.log, output.model, RunOptions.from_mapping(output.log.arguments | {"device": "cpu"}))

    @property
    def task(self) -> str:
        return self.model.task

    @property
    def is_prediction(self) -> bool:
        return self.log.function == "predict"

    @property
    def noun(self) -> str:
        """What the embedding plot has a point for."""
        return "graph" if self.task == "graphs" else "node"

    @property
    def example_noun(self) -> str:
        """What the task predicts for."""
        return "edge" if self.task == "classify-edges" else self.noun

    @property
    def worker_count(self) -> int:
        return self.options.workers or count_cores()

    @property
    def is_reproducible(self) -> bool:
        return self.options.seed is not None or self.is_prediction or "checkpoint" in self.get_task_arguments()

    def get_target_models(self) -> dict[str, Any]:
        """Return the model of each target by its section in the log, which is blank if there is only one."""
        from nodeloom.tasks.multi_target import MultiTargetModel  # it imports Numba, which `plot` does not need

        model = self.model
        return dict(zip(model.names, model.models, strict=True)) if isinstance(model, MultiTargetModel) else {"": model}

    def is_classifier_gnn(self, embedder: object) -> bool:
        models = self.get_target_models().values()
        return self.task == "classify" and any(embedder is gnn for model in models for gnn, _ in model.list_gnns())

    def get_task_arguments(self) -> dict[str, Any]:
        excluded = "method", "quiet", "seed", "workers"
        arguments = {name: value for name, value in self.log.arguments.items() if name not in excluded}
        return {name: value for name, value in arguments.items() if value is not None and value is not False}

    def format_settings(self) -> dict[str, str]:
        """Return the effective settings by flag. Those that the task selected are in the diagnostics instead."""
        method = self.model.metadata.method
        options = method.get_effective_options()
        # A loaded method cannot tell which options were explicit, since it is constructed with all of them.
        changed = [name for name in options if getattr(method, name) != getattr(type(method), name)]
        explicit = changed if self.is_prediction else method.get_explicit_options()
        options = {name: value for name, value in options.items() if name in explicit or self.uses_default(name)}
        run_options = {"seed": self.options.seed, "workers": self.worker_count}
        values = {"method": method.name, **options, **self.get_task_arguments(), **run_options}
        return {format_flag(name): format_setting(value) for name, value in values.items() if value is not None}

    def uses_default(self, name: str) -> bool:
        """`graphs` and `relations` select their own defaults, and several tasks ignore `dimensions`."""
        method = self.model.metadata.method
        if method.name == "auto" or (self.task in ("graphs", "relations") and isinstance(method, GNN)):
            return name == "effort" or (name == "dimensions" and self.task == "embed")
        return name != "readout" and not (name == "dimensions" and self.task == "classify" and isinstance(method, GNN))

    def format_command(self) -> str:
        """Return the command line or the Python call, with the number of workers, on which the output depends."""
        if (words := self.log.command_line) is not None:
            if self.options.workers is None and self.is_reproducible and "--" not in words:
                words = [*words, "--workers", str(self.worker_count)]
            return shlex.join(["nodeloom", *words])
        run_options = {"seed": self.options.seed, "workers": self.worker_count if self.is_reproducible else None}
        values = self.get_task_arguments() | run_options
        keywords = [format_keyword(name, value) for name, value in values.items() if value is not None]
        if self.is_prediction:
            return f"model.predict({', '.join(['graph', *keywords])})"
        arguments = ["graph", format_method(self.log.arguments["method"]), *keywords]
        return f"nl.{self.task.replace('-', '_')}({', '.join(arguments)})"

    def describe_reproducibility(self) -> str:
        if not self.is_reproducible:
            return "This run had no seed, so it cannot be repeated exactly. With a seed, the output is byte-identical."
        reason = ", as the checkpoint keeps its seed" if self.options.seed is None and not self.is_prediction else ""
        return f"On the same input and machine, this gives the same output{reason}."


def format_method(method: Method | str) -> str:
    if isinstance(method, str):
        return repr(method)
    names = [name for name in method.get_effective_options() if name in method.get_explicit_options()]
    return f"nl.{type(method).__name__}({', '.join(format_keyword(name, getattr(method, name)) for name in names)})"


def format_keyword(name: str, value: Any) -> str:
    """In-memory data is shown as a variable with the parameter's name."""
    if isinstance(value, str | PathLike):
        return f"{name}={fspath(value)!r}"
    return f"{name}={value if is_numeric_literal(value) else getattr(value, '__name__', name)}"


def format_setting(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if is_numeric_literal(value) or isinstance(value, str | PathLike | type):
        return format_cell(format_option_value(value))
    return "passed in Python"


def is_numeric_literal(value: Any) -> bool:
    return all(isinstance(item, Real | None) for item in (value if isinstance(value, tuple) else [value]))
