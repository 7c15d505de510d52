"""`SparseAdagrad` on a GPU, whose steps a CUDA graph can capture."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nodeloom.backends.cuda_graphs import CudaGraphCache
from nodeloom.backends.device import resolve_device, upload_array
from nodeloom.estimators.kg.cuda_loss import CudaSoftmaxLoss
from nodeloom.estimators.kg.loss import QueryBatch
from nodeloom.estimators.kg.optimizer import SparseAdagrad


class DeviceState(NamedTuple):
    table: Tensor
    squares: Tensor
    average: Tensor
    learning_rates: Tensor
    loss: CudaSoftmaxLoss

    def update_rows(self, answer_count: float, *arrays: Tensor) -> Tensor:
        """A row that is listed several times gets the same new value from each."""
        rows, gradients, loss = self.loss.compute_gradients(self.table, *arrays)
        squares = self.squares[rows].addcmul_(gradients, gradients)
        self.squares[rows] = squares
        steps = gradients.mul_(self.learning_rates[rows, None])
        self.table[rows] = self.table[rows].addcdiv_(steps, squares.sqrt_(), value=-1)
        return loss / answer_count


class CudaAdagrad(SparseAdagrad):
    """The arrays are uploaded at the first step, after any checkpoint has filled them, and stay on the device."""

    @cached_property
    def state(self) -> DeviceState:
        device = resolve_device(self.context.device)
        arrays = self.table, self.squares, self.average, self.learning_rates.astype(self.table.dtype)
        table, squares, average, learning_rates = (upload_array(array, device) for array in arrays)
        return DeviceState(table, squares, average, learning_rates, CudaSoftmaxLoss(self.loss, device))

    @cached_property
    def graphs(self) -> CudaGraphCache:
        return CudaGraphCache(self.state.table.device)

    def take_step(self, batches: list[QueryBatch], rng: np.random.Generator, answer_count: float) -> Tensor:
        return self.graphs.run(self.state.update_rows, answer_count, *self.state.loss.pack_step(batches, rng))

    def finish_epoch(self, rate: np.float32) -> None:
        state = self.state
        state.average.lerp_(state.table, float(rate))  # in a frozen row, both are equal
        torch.from_numpy(self.average).copy_(state.average)
        if self.context.checkpoints:
            torch.from_numpy(self.table).copy_(state.table)
            torch.from_numpy(self.squares).copy_(state.squares)
