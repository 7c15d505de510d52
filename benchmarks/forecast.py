"""`links` on events with times beside a LightGBM recipe, and without times beside an earlier release.

    python benchmarks/forecast.py --events DATA/uci_messages --static DATA/cora DATA/ppi --release OLD/src
    python benchmarks/forecast.py --generated 1000000

Events: the last 15% are each scored against one random target, given all earlier events. The recipe is LightGBM on the
recency and counts of a pair and its endpoints. Static graphs: a tenth of the edges is scored against as many random
pairs, and whole commands are timed.
"""

import argparse
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import lightgbm
import numpy as np
import polars as pl
from common import print_header, print_row, time_command
from sklearn.metrics import average_precision_score, roc_auc_score

import nodeloom as nl

ENDPOINTS = ["source", "target"]
TEST_FRACTION = 0.15
MAX_TEST_COUNT = 20_000
MAX_RECIPE_POSITIVE_COUNT = 100_000


def generate_events(count, rng):
    """Users of uneven activity visit items of their own taste, in bursts, and often return to an earlier one."""
    user_count = count // 50
    item_count = count // 200
    users = (user_count * rng.random(count // 5) ** 2).astype(int).repeat(5)
    times = rng.integers(10**7, size=count // 5).repeat(5) + rng.integers(600, size=len(users))
    ranks = (item_count // 20 * rng.random(len(users)) ** 3).astype(int)
    favorites = (users * 7919 + rng.integers(4, size=len(users))) % (item_count // 20)
    tastes = np.where(rng.random(len(users)) < 0.7, users % 20, rng.integers(20, size=len(users)))
    items = 20 * np.where(rng.random(len(users)) < 0.4, favorites, ranks) + tastes
    return pl.DataFrame({"source": users, "target": user_count + items, "time": times})


def build_recipe_features(events, pairs):
    history = events.rows()
    times = defaultdict(list)
    neighbors = defaultdict(set)
    features = np.full((len(pairs), 25), np.nan)
    position = 0
    for index, source, target, now in pairs.with_row_index().sort("time").rows():
        while position < len(history) and history[position][2] < now:
            first, second, event_time = history[position]
            for key in (first, second), (first, None), (None, second):
                times[key].append(event_time)
            neighbors[first].add(second)
            neighbors[second].add(first)
            position += 1
        row = [len(neighbors[source] & neighbors[target])]
        for key in (source, target), (target, source), (source, None), (target, None), (None, source), (None, target):
            row += [len(times[key]), *(now - times[key][-k] if len(times[key]) >= k else np.nan for k in (1, 2, 5))]
        features[index] = row
    return features


def add_random_targets(positives, events, rng):
    targets = rng.choice(events["target"].unique(maintain_order=True).to_numpy(), len(positives))
    return pl.concat([positives, positives.with_columns(target=targets)])


def score_with_recipe(train, events, pairs):
    recent = train.tail(min(len(train) // 2, MAX_RECIPE_POSITIVE_COUNT))
    features = build_recipe_features(train, add_random_targets(recent, train, np.random.default_rng(0)))
    model = lightgbm.LGBMClassifier(n_estimators=400, learning_rate=0.03, colsample_bytree=0.5, verbose=-1, n_jobs=2)
    model.fit(features, np.arange(len(features)) < len(recent))
    return model.booster_.predict(build_recipe_features(events, pairs))


def score_with_nodeloom(train, events, pairs, effort):
    graph = nl.Graph.from_edges(train, directed=True)
    model = nl.links(graph, pairs=train[:1], effort=effort, seed=0, quiet=True).model
    return model.predict(nl.Graph.from_edges(events, directed=True), pairs=pairs, quiet=True).table["score"]


def compare_forecasts(name, events, efforts):
    events = events.select(*ENDPOINTS, "time").sort("time", maintain_order=True)
    train = events.filter(pl.col("time") < events["time"].quantile(1 - TEST_FRACTION))
    test = events[len(train) :].sample(min(len(events) - len(train), MAX_TEST_COUNT), seed=0)
    pairs = add_random_targets(test, events, np.random.default_rng(1))

    def measure_scores(function, *arguments):
        start_time = time.perf_counter()
        precision = average_precision_score(
            np.arange(len(pairs)) < len(test), function(train, events, pairs, *arguments)
        )
        seconds = time.perf_counter() - start_time
        return seconds, f"{seconds:.1f} s, AP {precision:.4f}"

    recipe_seconds, recipe = measure_scores(score_with_recipe)
    for effort in efforts:
        seconds, result = measure_scores(score_with_nodeloom, effort)
        print_row(name, f"forecast, {effort}", f"recipe {recipe}", result, f"{recipe_seconds / seconds:.1f}×")


def compare_releases(directory, release, efforts, temporary_directory):
    rng = np.random.default_rng(0)
    edges = pl.read_csv(next(directory.glob("edges.csv*"))).select(ENDPOINTS).sample(fraction=1, shuffle=True, seed=0)
    edges = edges.filter(pl.col("source") != pl.col("target"))
    nodes = pl.read_csv(next(directory.glob("nodes.csv*"))).select("id")
    test_count = len(edges) // 10
    known = set(edges.rows()) | set(edges.select(ENDPOINTS[::-1]).rows())
    samples = map(tuple, rng.choice(nodes["id"].to_numpy(), (test_count, 2)).tolist())
    negatives = pl.DataFrame([pair for pair in samples if pair not in known], edges.schema, orient="row")
    paths = {name: temporary_directory / f"{name}.csv" for name in ("edges", "nodes", "pairs", "output")}
    edges[test_count:].write_csv(paths["edges"])
    nodes.write_csv(paths["nodes"])
    pl.concat([edges[:test_count], negatives]).write_csv(paths["pairs"])
    command = [sys.executable, "-m", "nodeloom", "links", paths["edges"], "--seed", "0", "-o", paths["output"]]
    command += ["--nodes", paths["nodes"], "--pairs", paths["pairs"]]
    command += [argument for path in directory.glob("features.npz") for argument in ("--features", path)]

    def measure_command(*options, **variables):
        seconds = time_command(*command, *options, **variables)
        scores = pl.read_csv(paths["output"])["score"]
        return seconds, f"{seconds:.1f} s, AUC {roc_auc_score(np.arange(len(scores)) < test_count, scores):.4f}"

    release_seconds, release_result = measure_command(PYTHONPATH=str(release))
    for effort in efforts:
        seconds, result = measure_command("--effort", effort)
        ratio = f"{release_seconds / seconds:.1f}×"
        print_row(directory.name, f"links, {effort}", f"release {release_result}", result, ratio)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--events", type=Path, nargs="*", default=[], help="directories with edges.csv")
    parser.add_argument("--generated", type=int, nargs="*", default=[], help="numbers of events")
    parser.add_argument("--static", type=Path, nargs="*", default=[], help="directories with edges.csv and nodes.csv")
    parser.add_argument("--release", type=Path, help="the source directory of the release to compare --static with")
    parser.add_argument("--efforts", nargs="+", default=["low", "medium"])
    arguments = parser.parse_args()
    if arguments.static and not arguments.release:
        parser.error("--static needs --release")
    print_header()
    for directory in arguments.events:
        compare_forecasts(directory.name, pl.read_csv(next(directory.glob("edges.csv*"))), arguments.efforts)
    for count in arguments.generated:
        compare_forecasts(f"{count:,} events", generate_events(count, np.random.default_rng(0)), arguments.efforts)
    with tempfile.TemporaryDirectory() as name:
        for directory in arguments.static:
            compare_releases(directory, arguments.release, arguments.efforts, Path(name))


if __name__ == "__main__":
    main()
