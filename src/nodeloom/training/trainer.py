"""`Trainer`: the epoch loop, with early stopping, best-state keeping, progress and checkpoints. It imports no torch."""

import math
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from copy import deepcopy
from dataclasses import asdict, dataclass, field
from itertools import islice
from typing import Any, NamedTuple, SupportsFloat, TypeVar

from nodeloom.config.errors import InputError
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.events import TrainingCurve
from nodeloom.runtime.progress import Progress
from nodeloom.training.checkpoint import open_stage
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.stage_file import NamedArrays

Batch = TypeVar("Batch")

# By default, training stops after this many steps without improvement, and no fewer than this many epochs.
EARLY_STOPPING_STEPS = 100
EARLY_STOPPING_EPOCHS = 5
MAX_PENDING_LOSSES = 256  # on a GPU, where reading a loss waits for its step


class Validation(NamedTuple):
    """A validation error with a verdict. A bare error improves, and its state is kept, if it is the lowest so far."""

    error: float
    is_improvement: bool  # resets early stopping
    keep_state: bool


@dataclass
class TrainingHistory:
    """The mean loss and the validation error of each epoch. Epochs count from 1. The fields are checkpoint keys."""

    losses: list[float] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)
    best_epoch: int = 0
    best_error: float = math.inf
    last_improved_epoch: int = 0
    stopped: bool = False
    step_count: int = 0  # in the current epoch
    loss_sum: float = 0.0  # over those steps

    def create_curve(self, description: str) -> TrainingCurve:
        best_epoch = self.best_epoch if self.errors else None
        return TrainingCurve(
            description, "epochs", range(1, len(self.losses) + 1), self.losses, self.errors, best_epoch
        )

    def describe(self) -> str:
        return f"kept epoch {self.best_epoch} of {len(self.losses)}"


@dataclass(frozen=True)
class EarlyStopping:
    """When to validate and when to stop. The fields after `rounds` save time, and apply only if it is None."""

    rounds: int | None = None  # epochs without improvement
    validation_interval_steps: int = 1
    target_error: float = -math.inf  # improvements below it no longer reset early stopping
    baseline_error: float = math.inf  # a run that cannot reach it at its recent rate is abandoned

    def should_validate(self, history: TrainingHistory, max_epochs: int) -> bool:
        """The first and the last epoch are always validated."""
        epoch = len(history.losses)
        interval = math.ceil(self.validation_interval_steps / history.step_count)
        return bool(self.rounds) or (epoch - 1) % interval == 0 or epoch == max_epochs

    def should_stop(self, history: TrainingHistory, max_epochs: int) -> bool:
        epoch = len(history.losses)
        rounds = self.rounds or math.ceil(max(EARLY_STOPPING_EPOCHS, EARLY_STOPPING_STEPS / history.step_count))
        if epoch >= max_epochs or epoch - history.last_improved_epoch >= rounds:
            return True
        if self.rounds or len(history.errors) <= rounds:
            return False
        earlier_error = min(history.errors[:-rounds])
        projected_gain = (earlier_error - history.best_error) / rounds * (max_epochs - epoch)
        return earlier_error < self.target_error or history.best_error - projected_gain > self.baseline_error


@dataclass
class TrainingState:
    """Everything that training changes, in place. A subclass adds a device and a random generator by the hooks."""

    arrays: NamedArrays  # what a checkpoint holds, including `tracked` and `best`
    tracked: Sequence[Any] = ()  # copied to `best` when an epoch is kept, and back when training ends
    best: Sequence[Any] = ()

    def copy(self, sources: Sequence[Any], destinations: Sequence[Any]) -> None:
        for source, destination in zip(sources, destinations, strict=False):
            destination[...] = source

    def is_skippable(self, batch: Any) -> bool:
        """Return whether `batch` is cheap to generate again, so that a checkpoint may be saved within its epoch."""
        return False

    def before_save(self) -> None: ...

    def after_resume(self) -> None: ...

    def after_skipped_batches(self) -> None: ...

    def after_epoch(self) -> None: ...


@dataclass(frozen=True)
class Trainer:
    identity: StageIdentity
    description: str  # labels the progress bar and the training curve
    max_epochs: int
    stopping: EarlyStopping = field(default_factory=EarlyStopping)
    steps_per_epoch: int | None = None  # if given, progress counts steps and not epochs
    divergence_hint: str = "Decrease `learning_rate`."
    create_progress: Callable[[str, int, str, bool, int], Progress] = Progress

    def fit(
        self,
        state: TrainingState,
        batches: Callable[[int], Generator[Batch, None, None]],
        step: Callable[[Batch], SupportsFloat],
        validate: Callable[[], float | Validation] | None,
        context: RunContext,
    ) -> TrainingHistory:
        """Train until early stopping or `max_epochs`, resuming from the checkpoint if `context` has one.

        Args:
            state: What `step` changes. It ends at the best epoch, or without `validate` at the last.
            batches: Generates the batches of an epoch, given its number from 1.
            step: Trains on one batch and returns its mean loss, as a float or as a device scalar that is read later.
            validate: Returns the error of the current state.
            context: Receives the training curve.

        Raises:
            InputError: If the loss of an epoch is not finite.
        """
        stage = open_stage(self.identity, state.arrays, context, state.before_save)
        history = TrainingHistory(**deepcopy(stage.resume()))
        state.after_resume()
        if self.stopping.rounds or len(history.losses) >= self.max_epochs:  # a migrated history may lack the flag
            history.stopped |= self.stopping.rounds is None or self.stopping.should_stop(history, self.max_epochs)
        scale = self.steps_per_epoch or 1
        unit = "steps" if self.steps_per_epoch else "epochs"
        completed = scale * len(history.losses)
        with self.create_progress(
            self.description, scale * self.max_epochs, unit, context.quiet, completed
        ) as progress:
            pending_losses: list[SupportsFloat] = []

            def read_pending_losses() -> None:
                for loss in map(float, pending_losses):
                    history.loss_sum += loss
                    history.step_count += 1
                    progress.advance(1 if self.steps_per_epoch else 0, [(loss, 1)])
                pending_losses.clear()

            while not history.stopped:
                with closing(batches(len(history.losses) + 1)) as epoch_batches:
                    if history.step_count:
                        deque(islice(epoch_batches, history.step_count), maxlen=0)
                        state.after_skipped_batches()
                    for batch in epoch_batches:
                        pending_losses.append(step(batch))
                        is_save_due = state.is_skippable(batch) and stage.is_save_due()
                        if (
                            is_save_due
                            or isinstance(pending_losses[0], float)
                            or len(pending_losses) == MAX_PENDING_LOSSES
                        ):
                            read_pending_losses()
                        if is_save_due:
                            stage.save_if_due(**asdict(history))
                read_pending_losses()
                progress.advance(0 if self.steps_per_epoch else 1)
                self._finish_epoch(history, state, validate)
                if stage.is_save_due(history.stopped):
                    stage.save_if_due(history.stopped, **asdict(history))
            progress.finish()
        state.copy(state.best, state.tracked)
        context.log_event(history.create_curve(self.description))
        return history

    def _finish_epoch(
        self, history: TrainingHistory, state: TrainingState, validate: Callable[[], float | Validation] | None
    ) -> None:
        history.losses.append(history.loss_sum / history.step_count)
        epoch = len(history.losses)
        if not math.isfinite(history.loss_sum):
            raise InputError(f"Training diverged in epoch {epoch}: loss is {history.loss_sum}. {self.divergence_hint}")
        if validate is not None and not self.stopping.should_validate(history, self.max_epochs):
            history.errors.append(history.errors[-1])
        else:
            result = Validation(math.inf, True, True) if validate is None else validate()
            if not isinstance(result, Validation):
                is_lowest = result < history.best_error or epoch == 1
                result = Validation(result, is_lowest, is_lowest)
            if validate is not None:
                history.errors.append(result.error)
            if result.is_improvement:
                history.last_improved_epoch = epoch
            if result.keep_state:
                history.best_epoch = epoch
                history.best_error = result.error
                state.copy(state.tracked, state.best)
        history.stopped = self.stopping.should_stop(history, self.max_epochs)
        history.step_count = 0
        history.loss_sum = 0.0
        state.after_epoch()
