"""Generated graphs of any size, in shapes that no default was tuned on.

Each is the plain graph with one property changed. The plain graph has planted groups as its labels, half of them
missing, skewed degrees, and five edges per node.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
from scipy.sparse import csr_array, save_npz

EDGES_PER_NODE = 5
GROUP_COUNT = 8
MIXING_FRACTION = 0.25
COMPONENT_SIZE = 8  # nodes in a tiny component


@dataclass(frozen=True)
class GeneratedGraph:
    edges: pl.DataFrame
    groups: np.ndarray
    columns: tuple[pl.Series, ...] = ()
    features: csr_array | None = None
    graphs: pl.DataFrame | None = None
    directed: bool = False
    name: object = str

    def write(self, directory, rng):
        """Write the files, and return the arguments of `read` for them."""
        directory.mkdir(parents=True, exist_ok=True)
        ids = pl.Series("id", [self.name(node) for node in range(len(self.groups))])
        labels = pl.Series("label", [f"c{group}" for group in self.groups])
        labels = labels.scatter(np.flatnonzero(rng.random(len(ids)) < 0.5), None)
        tables = {
            "edges": self.edges.with_columns(ids.gather(self.edges[end]).alias(end) for end in ("source", "target")),
            "nodes": pl.DataFrame([ids, *([labels] if self.graphs is None else []), *self.columns]),
            "graphs": self.graphs,
        }
        files = {name: str(directory / f"{name}.csv") for name, table in tables.items() if table is not None}
        for name, path in files.items():
            tables[name].write_csv(path)
        if self.features is not None:
            save_npz(files.setdefault("features", str(directory / "features.npz")), self.features)
        return files | ({"directed": True} if self.directed else {})


def create_graph(sources, targets, groups):
    edges = pl.DataFrame({"source": sources, "target": targets}).filter(pl.col("source") != pl.col("target"))
    return GeneratedGraph(edges.unique(maintain_order=True), groups)


def draw_targets(sources, target_count, groups, rng):
    """Draw targets mostly from the source's group, favoring low indices. A group is an index modulo `groups`."""
    rows = (target_count // groups * rng.random(len(sources)) ** 2).astype(int)
    is_mixed = rng.random(len(sources)) < MIXING_FRACTION
    return rows * groups + np.where(is_mixed, rng.integers(groups, size=len(sources)), sources % groups)


def generate_plain(node_count, rng, groups=GROUP_COUNT):
    sources = np.arange(node_count).repeat(EDGES_PER_NODE)
    return create_graph(sources, draw_targets(sources, node_count, groups, rng), np.arange(node_count) % groups)


def generate_weighted(node_count, rng):
    sample = generate_plain(node_count, rng)
    return replace(sample, edges=sample.edges.with_columns(weight=rng.lognormal(0, 2, len(sample.edges))))


def generate_directed(node_count, rng):
    return replace(generate_plain(node_count, rng), directed=True)


def generate_bipartite(node_count, rng):
    """A fifth are items, and the others choose among them."""
    sources = np.arange(node_count // 5, node_count).repeat(EDGES_PER_NODE + 1)
    return create_graph(
        sources, draw_targets(sources, node_count // 5, GROUP_COUNT, rng), np.arange(node_count) % GROUP_COUNT
    )


def generate_stars(node_count, rng):
    """One hub for all, one for each group, and one ordinary edge a node."""
    nodes = np.arange(node_count)
    targets = np.r_[0 * nodes, nodes % GROUP_COUNT, draw_targets(nodes, node_count, GROUP_COUNT, rng)]
    return create_graph(np.tile(nodes, 3), targets, nodes % GROUP_COUNT)


def generate_components(node_count, rng):
    """Rings with chords. The more chords, the higher the group."""
    nodes = np.arange(node_count - node_count % COMPONENT_SIZE)
    first_nodes = nodes - nodes % COMPONENT_SIZE
    groups = nodes // COMPONENT_SIZE % 3
    chords = nodes[rng.random(len(nodes)) < 0.1 + 0.3 * groups]
    targets = np.r_[
        first_nodes + (nodes + 1) % COMPONENT_SIZE, first_nodes[chords] + rng.integers(COMPONENT_SIZE, size=len(chords))
    ]
    return create_graph(np.r_[nodes, chords], targets, groups)


def generate_collection(node_count, rng):
    """The components as graphs to classify."""
    sample = generate_components(node_count, rng)
    graph_ids = np.arange(len(sample.groups)) // COMPONENT_SIZE
    atoms = rng.choice(list("CNOS"), len(sample.groups))
    graphs = pl.DataFrame({"graph": graph_ids[::COMPONENT_SIZE], "label": sample.groups[::COMPONENT_SIZE]})
    return replace(sample, columns=(pl.Series("graph", graph_ids), pl.Series("atom", atoms)), graphs=graphs)


def generate_long_ids(node_count, rng):
    def format_id(node):
        return f"https://example.org/catalogue/größe/{hashlib.sha512(str(node).encode()).hexdigest()}"

    return replace(generate_plain(node_count, rng), name=format_id)


def generate_words(node_count, rng):
    """Sparse bag-of-words features: 30 of 50,000 words per node, half Zipf-like and half correlated with its group."""
    rows = np.arange(node_count).repeat(30)
    word_ids = draw_targets(rows, 50_000, GROUP_COUNT, rng)
    word_ids = np.where(rng.random(len(rows)) < 0.5, word_ids, (50_000 ** rng.random(len(rows))).astype(int) - 1)
    features = csr_array((np.ones(len(rows), np.float32), (rows, word_ids)), (node_count, 50_000))
    return replace(generate_plain(node_count, rng), features=features)


def generate_columns(node_count, rng):
    """Numeric columns with missing values, and categorical columns."""
    sample = generate_plain(node_count, rng)
    numbers = rng.normal(size=(20, node_count)) + rng.normal(0, 0.3, (20, GROUP_COUNT))[:, sample.groups]
    numbers[rng.random(numbers.shape) < 0.02] = np.nan
    table = [pl.Series(f"x{index}", values.round(3), nan_to_null=True) for index, values in enumerate(numbers)]
    table += [
        pl.Series(f"kind{size}", [f"k{kind}" for kind in rng.integers(size, size=node_count)]) for size in (3, 40)
    ]
    return replace(sample, columns=tuple(table))


def generate_classes(node_count, rng):
    return generate_plain(node_count, rng, groups=min(200, node_count // 8))


def generate_relations(node_count, rng):
    """256 relations, which determine the groups of both endpoints."""
    sample = generate_plain(node_count, rng)
    sources, targets = sample.edges.to_numpy().T % GROUP_COUNT
    kinds = 4 * (sources * GROUP_COUNT + targets) + rng.integers(4, size=len(sources))
    return replace(sample, edges=sample.edges.with_columns(relation=pl.Series([f"r{kind}" for kind in kinds])))


def generate_signed(node_count, rng):
    """Edges within a group tend to be positive. A fifth of the labels is blank."""
    sample = generate_plain(node_count, rng)
    sources, targets = sample.groups[sample.edges.to_numpy().T]
    labels = pl.Series(((sources == targets) ^ (rng.random(len(sources)) < 0.1)).astype(int))
    labels = labels.scatter(np.flatnonzero(rng.random(len(labels)) < 0.2), None)
    return replace(sample, edges=sample.edges.with_columns(label=labels), directed=True)


SHAPES = {
    shape.__name__.removeprefix("generate_"): shape
    for shape in (
        *(
            generate_plain,
            generate_weighted,
            generate_directed,
            generate_bipartite,
            generate_stars,
            generate_components,
        ),
        *(
            generate_collection,
            generate_long_ids,
            generate_words,
            generate_columns,
            generate_classes,
            generate_relations,
            generate_signed,
        ),
    )
}


def generate_dataset(shape, node_count, directory):
    rng = np.random.default_rng(node_count)
    return SHAPES[shape](node_count, rng).write(directory, rng)
