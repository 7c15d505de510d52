"""Times `graphs` on generated molecules: python benchmarks/molecules.py MOLECULE_COUNT [TARGET_COUNT] [WORKERS]."""

import resource
import sys
import time

import numpy as np
import polars as pl

import nodeloom as nl

RINGS = [
    "c1ccc({})cc1",
    "c1ccc({})nc1",
    "C1CCN({})CC1",
    "c1csc({})n1",
    "C1CC({})C1",
    "c1ccc2cc({})ccc2c1",
    "C1COC({})C1",
]
LINKERS = ["", "C", "CC", "O", "N", "C(=O)N", "NC(=O)", "S(=O)(=O)", "C(C)", "CO"]
END_GROUPS = ["C", "F", "Cl", "OC", "N", "C#N", "C(=O)O", "C(F)(F)F", "CCO", "N(C)C"]
MISSING_FRACTION = 0.15


def generate_table(molecule_count: int, target_count: int) -> pl.DataFrame:
    """Return chains of three rings, about 27 atoms each, with binary targets that depend on their parts."""
    rng = np.random.default_rng(0)
    rings = rng.integers(len(RINGS), size=(molecule_count, 3))
    linkers = rng.integers(len(LINKERS), size=(molecule_count, 3))
    ends = rng.integers(len(END_GROUPS), size=(molecule_count, 2))
    strings = []
    for ring_indices, linker_indices, (first, last) in zip(rings, linkers, ends, strict=True):
        text = END_GROUPS[last]
        for depth, (ring, linker) in enumerate(zip(ring_indices, linker_indices, strict=True)):
            digits = str.maketrans("12", f"{2 * depth + 1}{2 * depth + 2}")
            text = LINKERS[linker] + RINGS[ring].translate(digits).format(text)
        strings.append(f"C({END_GROUPS[first]}){text}")
    table = pl.DataFrame({"smiles": strings})
    for index in range(target_count):
        scores = sum(rng.normal(size=10)[parts].sum(axis=1) for parts in (rings, linkers, ends))
        scores += rng.normal(scale=2, size=molecule_count)
        labels = pl.Series(f"assay_{index}", scores > np.quantile(scores, 0.9)).cast(pl.Int8)
        table = table.with_columns(labels.scatter(np.flatnonzero(rng.random(molecule_count) < MISSING_FRACTION), None))
    return table


def run_benchmark(molecule_count: int, target_count: int = 1, workers: int | None = None) -> None:
    table = generate_table(molecule_count, target_count)
    start_time = time.perf_counter()
    start_cpu_time = time.process_time()
    graph = nl.Graph.from_smiles(table, label=table.columns[1:])
    read_seconds = time.perf_counter() - start_time
    result = nl.graphs(graph, seed=0, workers=workers, quiet=True)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(result.summary)
    print(
        f"{molecule_count:,} molecules, {target_count} targets: {time.perf_counter() - start_time:.1f} s, of which "
        f"reading {read_seconds:.1f} s; {time.process_time() - start_cpu_time:.1f} CPU s; {peak_gigabytes:.1f} GB"
    )


if __name__ == "__main__":
    run_benchmark(*map(int, sys.argv[1:]))
