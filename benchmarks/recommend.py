"""Recall and wall time of `links --top` as a command, beside a recipe and the ALS of the library implicit.

    python benchmarks/recommend.py DATA/amazon_beauty DATA/lastfm_artists --recipe RECIPE.py
    python benchmarks/recommend.py --generated 1000000

A data set has `nodes_TYPE.csv` and `edges_TYPE_TYPE.csv` tables, and the edges with a `split` column are predicted.
The generated one is cut before its last tenth of events. Recall is at 20, and the printed one is that of the rows that
`links` held out by itself. The recipe is a script that takes the same arguments as `nodeloom`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
import scipy.sparse as sp

TOP = 20
PAIR_COLUMNS = ["source", "target"]


def read_data_set(directory):
    """Return the node tables by type, and the edge tables by name with the predicted one first."""
    tables = {path.name.split(".")[0]: pl.read_csv(path) for path in sorted(directory.glob("*.csv*"))}
    nodes = {name.removeprefix("nodes_"): table for name, table in tables.items() if name.startswith("nodes_")}
    edges = {name.removeprefix("edges_"): table for name, table in tables.items() if name.startswith("edges_")}
    edges = dict(sorted(edges.items(), key=lambda item: "split" not in item[1].columns))
    name, table = next(iter(edges.items()))
    if "time" in table.columns:  # a position in the user's sequence, which is aligned at its end
        edges[name] = table.with_columns(time=1000 + pl.col("time") - pl.col("time").max().over("source"))
    return nodes, edges


def generate_data_set(event_count):
    """Each user favors three of many clusters, and often takes the item after the previous one."""
    rng = np.random.default_rng(0)
    user_count = event_count // 20
    cluster_count = event_count // 5000
    cluster_size = 100
    activities = rng.lognormal(0, 1, user_count)
    users = np.sort(rng.choice(user_count, round(event_count / 0.75), p=activities / activities.sum()))
    favorites = (cluster_count * rng.random((user_count, 3)) ** 2).astype(int)
    items = favorites[users, rng.integers(3, size=len(users))] * cluster_size
    items += (cluster_size * rng.random(len(users)) ** 2).astype(int)
    items = np.where(rng.random(len(users)) < 0.2, (np.roll(items, 1) + 1) % (cluster_count * cluster_size), items)
    times = rng.integers(10**7, size=len(users))
    events = pl.DataFrame({"source": users, "target": items, "time": times[np.lexsort((times, users))]})
    events = events.unique(PAIR_COLUMNS, keep="first", maintain_order=True).sort("time")
    events = events.with_columns(
        split=pl.when(pl.int_range(pl.len()) < event_count).then(pl.lit("train")).otherwise(pl.lit("test"))
    ).head(event_count * 10 // 9)
    train = events.filter(split="train")
    nodes = {
        name: train.select(id=pl.col(column).unique().sort())
        for name, column in zip(["user", "item"], PAIR_COLUMNS, strict=True)
    }
    return nodes, {"user_item": events.join(nodes["user"], left_on="source", right_on="id", how="semi")}


def write_schema(nodes, edges, directory):
    lines = []
    for name, table in nodes.items():
        table.write_csv(directory / f"nodes_{name}.csv")
        lines += [f"[nodes.{name}]", f'file = "nodes_{name}.csv"']
    for name, table in edges.items():
        train = table.filter(pl.col("split") != "test").drop("split") if "split" in table.columns else table
        train.write_csv(directory / f"edges_{name}.csv")
        source_type, target_type = name.split("_")
        lines += [f"[edges.{name}]", f'file = "edges_{name}.csv"']
        lines += [f'source_type = "{source_type}"', f'target_type = "{target_type}"']
    (directory / "graph.toml").write_text("\n".join(lines) + "\n")
    return directory / "graph.toml"


def compute_recall(suggestions, test):
    hits = test.join(suggestions.select(PAIR_COLUMNS).with_columns(hit=1), on=PAIR_COLUMNS, how="left")
    return hits.group_by("source").agg(pl.col("hit").fill_null(0).mean())["hit"].mean()


def run_als(edges_path, output_path):
    from implicit.als import AlternatingLeastSquares

    edges = pl.read_csv(edges_path)
    matrix = sp.csr_matrix((np.ones(len(edges), np.float32), edges.select(PAIR_COLUMNS).to_numpy().T))
    model = AlternatingLeastSquares(factors=64, regularization=10, alpha=10, random_state=0)
    model.fit(matrix, show_progress=False)
    users = np.unique(edges["source"])
    targets = model.recommend(users, matrix[users], TOP)[0]
    pl.DataFrame({"source": users.repeat(TOP), "target": targets.ravel()}).write_csv(output_path)


def measure_data_set(name, nodes, edges, arguments):
    edge_type, table = next(iter(edges.items()))
    with tempfile.TemporaryDirectory() as temporary:
        directory = Path(temporary)
        output_path = directory / "output.csv"
        options = ["links", write_schema(nodes, edges, directory), "--edge-type", edge_type, "--top", TOP, "--seed", 0]
        options += ["-o", output_path]
        commands = {
            f"nodeloom {effort}": ["-m", "nodeloom", *options, "--effort", effort, "--json"]
            for effort in arguments.efforts
        }
        if find_spec("implicit"):
            commands["implicit ALS"] = [__file__, "--als", directory / f"edges_{edge_type}.csv", output_path]
        if arguments.recipe:
            commands["recipe"] = [arguments.recipe, *options]
        seconds = {}
        for label, command in commands.items():
            start_time = time.perf_counter()
            process = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=True)
            seconds[label] = time.perf_counter() - start_time
            recall = compute_recall(pl.read_csv(output_path), table.filter(split="test"))
            line = f"{name:16} {label:16} {seconds[label]:6.1f} s  recall@{TOP} {recall:.4f}"
            if label.startswith("nodeloom"):
                printed = json.loads(process.stdout)["metrics"]["top"]
                low, high = printed["interval"][f"recall@{TOP}"]
                line += f"  printed {printed[f'recall@{TOP}']:.4f} ({low:.4f} to {high:.4f})"
            print(line, flush=True)
        for peer in seconds.keys() & {"recipe", "implicit ALS"}:
            ratios = [f"{effort} {seconds[f'nodeloom {effort}'] / seconds[peer]:.2f}" for effort in arguments.efforts]
            print(f"{name:16} time relative to {peer}: {', '.join(ratios)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", nargs="*", type=Path)
    parser.add_argument("--efforts", nargs="+", default=["low", "medium"])
    parser.add_argument("--recipe", type=Path)
    parser.add_argument("--generated", type=int, metavar="EVENTS")
    parser.add_argument("--als", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.als:
        run_als(*arguments.als)
    for directory in arguments.directories:
        measure_data_set(directory.name, *read_data_set(directory), arguments)
    if arguments.generated:
        measure_data_set("generated", *generate_data_set(arguments.generated), arguments)


if __name__ == "__main__":
    main()
