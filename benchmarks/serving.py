"""The latency of a bound model: queries, `add_edges`, and the two in alternation, beside one call of `predict`.

    python benchmarks/serving.py DATA/github DATA/com_dblp --models MODEL_DIRECTORY

Each update adds 100 edges, a tenth of them from new nodes. Models are trained with `--effort low` unless another is
given. Training is not timed, and `--models` keeps them for the next run.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import nodeloom as nl

TASKS = ["embed", "communities", "classify", "anomalies", "links"]
GOAL_MILLISECONDS = {"node": 1, "pair": 1, "top 10": 5, "add 100 edges": 50}
QUERY_COUNT = 200
UPDATE_COUNT = 10
EDGES_PER_UPDATE = 100
NEW_NODES_PER_UPDATE = 10
MAX_REPEATED_SECONDS = 2  # whole-graph work that takes longer is not timed again


def measure_milliseconds(function, *arguments, **options):
    start_time = time.perf_counter()
    output = function(*arguments, **options)
    return output, 1000 * (time.perf_counter() - start_time)


def measure_median(function, inputs):
    return np.median([measure_milliseconds(function, [item])[1] for item in inputs])


def load_model(task, graph, path, arguments):
    if path is not None and path.exists():
        return nl.load(path)
    query = {"pairs": [graph.ids[:2].to_list()]} if task == "links" else {}
    model = getattr(nl, task)(
        graph, effort=arguments.effort, seed=0, workers=arguments.workers, quiet=True, **query
    ).model
    if path is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        model.save(path)
    return model


def generate_edges(ids, update_index, rng):
    edges = rng.choice(ids, (EDGES_PER_UPDATE, 2)).tolist()
    for index in range(NEW_NODES_PER_UPDATE):
        edges[index][0] = f"new-{update_index}-{index}"
    return edges


def measure_model(model, graph, workers):
    """Return median milliseconds by the name of each measurement."""
    rng = np.random.default_rng(0)
    ids = graph.ids.to_numpy()
    nodes = rng.choice(ids, QUERY_COUNT).tolist()
    is_link_model = model.task == "links"
    query_name = "recommend_targets" if is_link_model else "predict_nodes"
    timings = {}
    predictor, timings["bind"] = measure_milliseconds(model.bind, graph, workers=workers)
    if timings["bind"] < 1000 * MAX_REPEATED_SECONDS:
        _, timings["predict"] = measure_milliseconds(model.predict, graph, ids=nodes[:1], workers=workers, quiet=True)
    if is_link_model:
        timings["pair"] = measure_median(predictor.score_pairs, rng.choice(ids, (QUERY_COUNT, 2)).tolist())
    timings["top 10" if is_link_model else "node"] = measure_median(getattr(predictor, query_name), nodes)

    rounds = []
    start_time = time.perf_counter()
    for update_index in range(UPDATE_COUNT):
        edges = generate_edges(ids, update_index, rng)
        predictor, add_time = measure_milliseconds(predictor.add_edges, edges)
        query_times = [np.nan, np.nan]
        if time.perf_counter() - start_time < MAX_REPEATED_SECONDS:
            query = getattr(predictor, query_name)
            query_times = [measure_milliseconds(query, [id])[1] for id in (edges[-1][0], edges[0][0])]
        rounds.append([add_time, *query_times])
    names = ["add 100 edges", "then a known endpoint", "then a new node"]
    return timings | dict(zip(names, np.nanmedian(rounds, axis=0), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datasets", nargs="+", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--effort", default="low")
    parser.add_argument("--models", type=Path, help="a directory that keeps the trained models")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    print("| Graph | Task | Measurement | Median ms | Goal ms | Ratio to goal |\n| --- | --- | --- | --- | --- | --- |")
    for directory in arguments.datasets:
        graph = nl.read(next(directory.glob("edges.*")), nodes=next(directory.glob("nodes.*"), None))
        for task in arguments.tasks:
            path = arguments.models and arguments.models / f"{directory.name}-{task}-{arguments.effort}"
            model = load_model(task, graph, path, arguments)
            for name, milliseconds in measure_model(model, graph, arguments.workers).items():
                goal = GOAL_MILLISECONDS.get(name)
                comparison = f"{goal} | {milliseconds / goal:.2f}" if goal else " | "
                print(f"| {directory.name} | {task} | {name} | {milliseconds:.2f} | {comparison} |", flush=True)


if __name__ == "__main__":
    main()
