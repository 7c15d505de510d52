"""One Adam step (Kingma and Ba, 2015) with an L2 penalty, in a single pass over flat float32 arrays."""

import numpy as np

from nodeloom.backends.array_types import Float32Array
from nodeloom.backends.numba.intrinsics import get_pointer
from nodeloom.backends.numba.jit import kernel

F32 = np.float32
BETA1 = 0.9
BETA2 = 0.999
SQUARED_EPSILON = 1e-16
MEAN_OFFSET = 1e-20  # keeps the weights and moments of an unused input from becoming subnormal, which is slow


@kernel
def take_adam_step(
    weights: Float32Array,
    gradients: Float32Array,
    means: Float32Array,
    squares: Float32Array,
    penalty: float,
    learning_rate: float,
    step: int,
) -> None:
    """Update `weights` and their moments in place. `penalty` × `weights` joins the gradient. `step` counts from 1."""
    step_size = F32(learning_rate * (1 - BETA2**step) ** 0.5 / (1 - BETA1**step))
    decay = F32(penalty)
    weight = get_pointer(weights, 0)
    gradient = get_pointer(gradients, 0)
    mean = get_pointer(means, 0)
    square = get_pointer(squares, 0)
    for index in range(len(weights)):
        total = gradient[index] + decay * weight[index]
        new_mean = F32(BETA1) * mean[index] + F32(1 - BETA1) * total + F32(MEAN_OFFSET)
        magnitude = max(abs(total), F32(SQUARED_EPSILON))
        new_square = F32(BETA2) * square[index] + F32(1 - BETA2) * (magnitude * magnitude + F32(SQUARED_EPSILON))
        mean[index] = new_mean
        square[index] = new_square
        weight[index] -= step_size * new_mean / np.sqrt(new_square)
