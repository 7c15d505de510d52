"""`Trainer` for small networks whose gradients are written out in NumPy. Importing torch takes longer than they do."""

import math
from collections.abc import Callable, Generator
from dataclasses import asdict, dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from nodeloom.backends.array_types import Float32Array
from nodeloom.backends.numba.adam import take_adam_step
from nodeloom.runtime.context import RandomStream, RunContext
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.trainer import EarlyStopping, Trainer, TrainingHistory, TrainingState

Weights = dict[str, Float32Array]
# From the step, which counts from 0, and its random generator, to the loss and the gradient of each parameter.
GradientFunction = Callable[[int, np.random.Generator], tuple[float, list[Float32Array]]]


@dataclass(frozen=True)
class AdamSchedule:
    epochs: int
    steps_per_epoch: int
    early_stopping_rounds: int
    learning_rate: float
    weight_decay: float  # of matrices only
    group_lasso: float = 0.0  # the penalty on the norm of each matrix in `lasso_names`
    lasso_names: tuple[str, ...] = ()

    def compute_penalty(self, name: str, weights: Float32Array) -> float:
        """Return the gradient of all penalties, as a multiple of `weights`."""
        if name in self.lasso_names:
            return self.weight_decay + self.group_lasso / math.sqrt(np.vdot(weights, weights) + 1e-12)
        return self.weight_decay if weights.ndim > 1 else 0.0


def train_arrays(
    parameters: Weights,
    compute_gradients: GradientFunction,
    validate: Callable[[], float] | None,
    schedule: AdamSchedule,
    identity: StageIdentity,
    context: RunContext,
    description: str,
) -> TrainingHistory:
    """Train the contiguous `parameters` in place. They end where `validate()` was lowest, or else at the last epoch."""
    means = {name: np.zeros(array.size, np.float32) for name, array in parameters.items()}
    squares = {name: np.zeros(array.size, np.float32) for name, array in parameters.items()}
    best = {name: array.copy() for name, array in parameters.items()} if validate else {}
    groups = {"model": parameters, "best": best, "adam.mean": means, "adam.square": squares}
    arrays = {f"{prefix}.{name}": array for prefix, group in groups.items() for name, array in group.items()}

    def generate_steps(epoch: int) -> Generator[tuple[int, np.random.Generator], None, None]:
        rng = context.create_rng(RandomStream.TRAINING, epoch)  # so that a checkpoint needs no generator state
        for step in range((epoch - 1) * schedule.steps_per_epoch, epoch * schedule.steps_per_epoch):
            yield step, rng

    def take_step(batch: tuple[int, np.random.Generator]) -> float:
        step, rng = batch
        loss, gradients = compute_gradients(step, rng)
        for (name, weights), gradient in zip(parameters.items(), gradients, strict=True):
            assert gradient.shape == weights.shape  # the kernel checks no bounds
            flat = weights.reshape(-1), np.ravel(gradient.astype(np.float32, copy=False)), means[name], squares[name]
            take_adam_step(*flat, schedule.compute_penalty(name, weights), schedule.learning_rate, step + 1)
        return loss

    identity = replace(identity, settings={**identity.settings, **asdict(schedule), "validated": bool(validate)})
    stopping = EarlyStopping(schedule.early_stopping_rounds)
    trainer = Trainer(identity, description, schedule.epochs, stopping, divergence_hint="Rescale the features.")
    state = TrainingState(arrays, list(parameters.values()), list(best.values()))
    with threadpool_limits(1, "blas"):  # the products are too small for more threads
        return trainer.fit(state, generate_steps, take_step, validate, context)
