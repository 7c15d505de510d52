"""`Trainer` for torch modules: Adam steps, checkpoint state and data parallelism."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from nodeloom.backends.array_types import Int32Array
from nodeloom.backends.cuda_graphs import CudaGraphCache
from nodeloom.config import GNN, NeuralMethod
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.progress import Progress
from nodeloom.training.hashing import StageIdentity
from nodeloom.training.torch_utils import Precision, use_matmul_precision
from nodeloom.training.trainer import EarlyStopping, Trainer, TrainingHistory, TrainingState


class CapturedLoss(NamedTuple):
    """The loss `compute(*arguments)`, whose whole step meets the requirements of `CudaGraphCache.run`."""

    compute: Callable[..., Tensor]
    arguments: tuple[Any, ...]


# A loss, or a function that computes it. An epoch of functions can be saved midway, since a resume need not call them.
LossStep = Tensor | Callable[[], Tensor] | CapturedLoss

DEFAULT_LEARNING_RATE = 0.01
ADAM_OPTIONS: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False}
GNN_MATMUL_PRECISION: Precision = "tf32"  # on a GPU, where float32 dense products would take most of a step


class Adam:
    """Torch's fused Adam kernel without `torch.optim`, whose imports take about 40% of a GCN run on Cora.

    Matrices decay toward zero, or toward their initial values if the module lists them in `anchored`.
    """

    def __init__(self, module: nn.Module, learning_rate: float, weight_decay: float) -> None:
        self.options: dict[str, Any] = ADAM_OPTIONS | {"lr": learning_rate, "weight_decay": 0.0}
        self.weight_decay = weight_decay
        self.anchors = {p: p.detach().clone() for p in getattr(module, "anchored", ())}
        self.states = {
            p: (torch.zeros_like(p), torch.zeros_like(p), torch.zeros((), device=p.device)) for p in module.parameters()
        }

    def step(self) -> None:
        rows = [(p, gradient, *state) for p, state in self.states.items() if (gradient := p.grad) is not None]
        parameters, gradients, means, squares, steps = zip(*rows, strict=True)
        with torch.no_grad():
            if self.weight_decay and (matrices := [row[:2] for row in rows if row[0].ndim > 1]):
                offsets = [p - self.anchors[p] if p in self.anchors else p for p, _ in matrices]
                torch._foreach_add_([gradient for _, gradient in matrices], offsets, alpha=self.weight_decay)
            torch._foreach_add_(steps, 1)
            torch._fused_adam_(parameters, gradients, means, squares, [], steps, **self.options)
        for parameter in parameters:
            parameter.grad = None


class DataParallelGroup:
    """The processes that take each training step together. This base class is a single process."""

    def shard_loss(self, compute_loss: Callable[[Int32Array], Tensor], nodes: Int32Array) -> Callable[[], Tensor]:
        """Return a function that computes this process's term of the mean loss over `nodes`."""
        return partial(compute_loss, nodes)

    def sum_scalar(self, value: float) -> float:
        return value

    def sum_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Replace each parameter's gradient with its sum over the processes."""

    def create_progress(self, description: str, total: int, unit: str, quiet: bool, completed: int) -> Progress:
        return Progress(description, total, unit, quiet, completed)


SINGLE_PROCESS = DataParallelGroup()


class TorchTrainingState(TrainingState):
    """Torch's CPU generator, a module's current and best tensors, and Adam's state, in the order of older formats."""

    def __init__(self, module: nn.Module, method: NeuralMethod, is_validated: bool) -> None:
        self.optimizer = Adam(module, method.learning_rate or DEFAULT_LEARNING_RATE, method.weight_decay or 0.0)
        self.epoch_rng_state = torch.get_rng_state()
        self.step_rng_state = torch.get_rng_state()
        current = get_state_tensors(module)
        best = {name: tensor.clone() for name, tensor in current.items()} if is_validated else {}
        tensors = {"rng.epoch": self.epoch_rng_state, "rng.step": self.step_rng_state}
        tensors |= {f"model.{name}": tensor for name, tensor in current.items()}
        tensors |= {f"best.{name}": tensor for name, tensor in best.items()}
        for name, parameter in module.named_parameters():
            keys = f"adam.mean.{name}", f"adam.square.{name}", f"adam.step.{name}"
            tensors |= zip(keys, self.optimizer.states[parameter], strict=True)
        self.tensors = list(tensors.values())
        self.host_tensors = [tensor.cpu() for tensor in self.tensors]  # the same objects, unless they are on a GPU
        arrays = {name: tensor.numpy() for name, tensor in zip(tensors, self.host_tensors, strict=True)}
        super().__init__(arrays, list(current.values()), list(best.values()))

    def copy(self, sources: Iterable[Tensor], destinations: Iterable[Tensor]) -> None:
        for source, destination in zip(sources, destinations, strict=False):
            destination.copy_(source)

    def is_skippable(self, batch: LossStep) -> bool:
        return not isinstance(batch, Tensor)

    def before_save(self) -> None:
        self.step_rng_state.copy_(torch.get_rng_state())
        self.copy(self.tensors, self.host_tensors)

    def after_resume(self) -> None:
        self.copy(self.host_tensors, self.tensors)
        torch.set_rng_state(self.epoch_rng_state)

    def after_skipped_batches(self) -> None:
        torch.set_rng_state(self.step_rng_state)

    def after_epoch(self) -> None:
        self.epoch_rng_state.copy_(torch.get_rng_state())


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of `train_module`, with functions that take a group, so that it can run on a cluster's workers."""

    module: nn.Module
    losses: Callable[[DataParallelGroup], Iterable[LossStep]]
    validate: Callable[[DataParallelGroup], float] | None
    method: NeuralMethod
    identity: StageIdentity
    description: str
    stopping: EarlyStopping = field(default_factory=EarlyStopping)

    def resolve_identity(self) -> StageIdentity:
        settings = {**self.method.get_effective_options(), "validated": self.validate is not None}
        return replace(self.identity, settings={**self.identity.settings, **settings})

    def create_state(self) -> TorchTrainingState:
        return TorchTrainingState(self.module, self.method, self.validate is not None)

    def run(self, context: RunContext, group: DataParallelGroup = SINGLE_PROCESS) -> TrainingHistory:
        state = self.create_state()
        parameters = list(self.module.parameters())
        is_gnn = isinstance(self.method, GNN)
        graphs = CudaGraphCache(parameters[0].device)

        def generate_steps(_: int) -> Generator[LossStep, None, None]:
            self.module.train()
            with use_matmul_precision(GNN_MATMUL_PRECISION if is_gnn else "ieee", parameters[0].device):
                yield from self.losses(group)

        def minimize_loss(compute_loss: Tensor | Callable[..., Tensor], *arguments: Any) -> Tensor:
            loss = compute_loss if isinstance(compute_loss, Tensor) else compute_loss(*arguments)
            loss.backward()  # type: ignore[no-untyped-call]
            group.sum_gradients(parameters)
            state.optimizer.step()
            return loss.detach()

        def take_step(step: LossStep) -> float | Tensor:
            if isinstance(step, CapturedLoss):
                return graphs.run(minimize_loss, step.compute, *step.arguments)
            loss = minimize_loss(step)
            return group.sum_scalar(loss.item()) if loss.is_cpu else loss

        @torch.no_grad()
        def validate() -> float:
            assert self.validate is not None
            self.module.eval()
            return self.validate(group)

        hint = f"Decrease `learning_rate` (currently {state.optimizer.options['lr']:g})"
        trainer = Trainer(
            self.resolve_identity(),
            self.description,
            self.method.epochs,
            replace(self.stopping, rounds=self.method.patience),
            divergence_hint=f'{hint}, or use `norm="layer"` or fewer `layers`.' if is_gnn else f"{hint}.",
            create_progress=group.create_progress,
        )
        history = trainer.fit(state, generate_steps, take_step, None if self.validate is None else validate, context)
        self.module.eval()
        return history


def train_module(
    module: nn.Module,
    losses: Callable[[], Iterable[LossStep]],
    validate: Callable[[], float] | None,
    method: NeuralMethod,
    identity: StageIdentity,
    context: RunContext,
    description: str | None = None,
) -> TrainingHistory:
    """Take an Adam step on each loss that `losses()` yields, in every epoch.

    The module ends in evaluation mode, in the state for which `validate()` was lowest, or without it in its last.
    To resume exactly, `losses` must take all its randomness from torch, and keep any counter in a module's buffer.
    """
    validate_job = None if validate is None else lambda _: validate()
    job = TrainingJob(module, lambda _: losses(), validate_job, method, identity, description or identity.name)
    return job.run(context)


def get_state_tensors(module: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.detach() for name, tensor in (*module.named_parameters(), *module.named_buffers())}
