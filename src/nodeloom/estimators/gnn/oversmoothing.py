"""Over-smoothing: the Dirichlet energy and pairwise distance of the node states after each layer.

States are L2-normalized first. That makes layers comparable, and removes the factor of √degree that is all that
distinguishes nodes in a collapsed GCN.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from nodeloom.backends.array_types import Float32Array, Int64Array
from nodeloom.backends.pattern import take_rows
from nodeloom.config import GNN
from nodeloom.nn import Pattern
from nodeloom.runtime.context import RunContext
from nodeloom.runtime.diagnostics import Diagnostic, Diagnostics
from nodeloom.runtime.events import LayerSmoothness
from nodeloom.training.node_loader import NodeLoader

SAMPLE_SIZE = 4096  # edges, and pairs of nodes
# Median distances. Orthogonal states are √2 apart.
SIMILAR_DISTANCE = 0.2
IDENTICAL_DISTANCE = 0.01
MIN_DISTINCT_DISTANCE = 0.7  # a mean distance that trained embeddings exceed by far
MAX_SHALLOW_LAYERS = 3  # too few to cause over-smoothing


def infer_with_smoothness(
    loader: NodeLoader, method: GNN, is_informative: Callable[[Float32Array], bool], context: RunContext
) -> tuple[Float32Array, Diagnostics]:
    """Return every node's output, and a warning if the network has collapsed. Log the smoothness of each layer.

    Similar states are no collapse if the outputs are informative, since norms or small differences may be enough.
    """
    edges, pairs = sample_edges_and_pairs(loader.block.pattern)
    energies = []
    mean_distances = []
    median_distances = []  # nodes that few messages reach stay distinct, and inflate the mean

    def measure_layer(states: Tensor) -> None:
        distances = compute_normalized_distances(states, pairs)
        energies.append(compute_rounded_mean(compute_normalized_distances(states, edges).square()))
        mean_distances.append(compute_rounded_mean(distances))
        median_distances.append(float(distances.median()))

    outputs = loader.infer(measure_layer)
    hidden_medians = median_distances if loader.encoder.head else median_distances[:-1]  # small logits point anywhere
    is_collapsed = is_oversmoothed(method, hidden_medians) and not is_informative(outputs)
    context.log_event(LayerSmoothness(energies, mean_distances, is_collapsed))
    if not is_collapsed:
        return outputs, ()
    hint = '`update="interpolate"`, ' if method.is_stateless else ""
    message = f"COLLAPSED: after {method.layers} layers the node states are nearly identical (over-smoothing)"
    return outputs, (
        Diagnostic("training", f'{message}, so try {hint}`jump="max"` or fewer `layers`', is_warning=True),
    )


def measure_smoothness(loader: NodeLoader, method: GNN, context: RunContext) -> None:
    """Log the smoothness of each layer, with no collapse warning."""
    infer_with_smoothness(loader, method, lambda _: True, context)


def is_oversmoothed(method: GNN, median_distances: list[float]) -> bool:
    """Return whether depth is what made the node states similar.

    Without residual updates, the first layers of a collapsed network decay too. A residual update can preserve a
    state, so merely similar states are what the labels required. Jumping knowledge reads the first layer directly.
    """
    if method.layers <= MAX_SHALLOW_LAYERS or method.jump != "last":
        return False
    if method.is_stateless:
        return median_distances[-1] < SIMILAR_DISTANCE
    return median_distances[-1] < IDENTICAL_DISTANCE and median_distances[0] > SIMILAR_DISTANCE


def are_outputs_distinct(pattern: Pattern, outputs: Float32Array) -> bool:
    distances = compute_normalized_distances(torch.from_numpy(outputs), sample_edges_and_pairs(pattern)[1])
    return compute_rounded_mean(distances) >= MIN_DISTINCT_DISTANCE


def sample_edges_and_pairs(pattern: Pattern) -> tuple[Int64Array, Int64Array]:
    """Return a fixed sample `[2, k]` of each, without self-loops. In a small graph it is exhaustive."""
    rng = np.random.default_rng(0)
    node_count = pattern.height
    entries = rng.choice(pattern.size, min(pattern.size, SAMPLE_SIZE), replace=False)
    edges = np.stack([pattern.indptr.searchsorted(entries, "right") - 1, pattern.picks[entries]])
    pairs = np.stack(np.divmod(rng.choice(node_count**2, min(node_count**2, SAMPLE_SIZE), replace=False), node_count))
    return edges[:, edges[0] != edges[1]], pairs[:, pairs[0] != pairs[1]]


def compute_normalized_distances(states: Tensor, pairs: Int64Array) -> Tensor:
    """Rows are normalized however small they are. A zero row stays zero."""
    left, right = (torch.nn.functional.normalize(take_rows(states, rows).double(), eps=1e-300) for rows in pairs)
    return torch.pairwise_distance(left, right, eps=0)


def compute_rounded_mean(values: Tensor) -> float:
    return float(f"{values.mean():.4g}") if len(values) else 0.0
