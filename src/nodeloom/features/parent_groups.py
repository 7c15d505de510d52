"""Groups of examples with one parent, such as a customer's orders, where the examples to predict have new parents."""

import numpy as np

from nodeloom.backends.array_types import AnyArray
from nodeloom.features.hops import GraphRows

MIN_PARENT_COUNT = 10  # of the training examples, so that a fifth of the parents can be held out
MAX_LABELED_RATIO = 0.25  # how often a queried example has a labeled sibling, relative to a training example


def group_by_parent(
    rows: GraphRows, example_count: int, train: AnyArray, queried: AnyArray
) -> tuple[str, AnyArray] | None:
    """Return an edge type and each example's partner in it, if `train` share partners that `queried` rarely have."""
    if not rows.graph.node_stores or not len(queried):
        return None
    candidates = []
    for hop in rows.list_hops():
        if hop.owner_type != rows.graph.labeled_type or not hop.is_to_one or hop.is_exclusive:
            continue
        hop_rows = rows.get_rows(hop)
        groups = np.arange(example_count)  # an example without a parent is its own group
        groups[hop_rows.owners] = example_count + hop_rows.partners
        counts = np.bincount(groups[train], minlength=groups.max() + 1)
        train_rate = np.mean(counts[groups[train]] > 1)
        # The margin keeps a few examples to predict from deciding by chance.
        queried_rate = np.mean(counts[groups[queried]] > 0) + 0.5 / len(queried) ** 0.5
        parent_count = np.count_nonzero(counts)
        if queried_rate < MAX_LABELED_RATIO * train_rate and parent_count >= MIN_PARENT_COUNT:
            candidates.append((parent_count, hop.edge_type, groups))
    return min(candidates, key=lambda candidate: candidate[0])[1:] if candidates else None


def describe_parent_groups(edge_type: str) -> str:
    return f"nodes with the same partner in {edge_type!r} are held out together, as the nodes to predict are"
