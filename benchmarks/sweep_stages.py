"""One case of the sweep, as commands, or in Python when this file is run. It prints a line of JSON for each stage."""

import json
import os
import resource
import sys
import time
from contextlib import contextmanager

COMMANDS_WITHOUT_MODEL = ("info", "walks", "convert")


def build_commands(case, read_arguments, node, workers):
    """The arguments for each stage. The first does what Python's read, learn, write and save do."""
    files = [read_arguments["edges"]]
    for name, value in read_arguments.items():
        files += [] if name == "edges" else [f"--{name}"] if value is True else [f"--{name}", value]
    run_options = ["--seed", "0", "--workers", str(workers), "--quiet"]
    first_arguments = {
        "info": [],
        "convert": ["-o", "graph.nodeloom"],
        "walks": ["--method", case["method"], "-o", "out.txt", *run_options],
    }.get(case["command"], ["--method", case["method"], "-o", "out.csv", "--save", "model", *run_options])
    next_stages = {
        "predict": ["predict", "model", *files, "-o", "again.csv", *run_options],
        "explain": ["explain", "model", *files, "--node", node, "-o", "influence.csv", *run_options],
        "similar": ["similar", "out.csv", node, "--quiet"],
        "plot": ["plot", "out.csv", "--nodes", read_arguments["nodes"], "-o", "map.html", *run_options[2:]],
    }
    if "report" in case["next_stages"]:
        first_arguments += ["--report", "report.html"]
    return {"command": [case["command"], *files, *first_arguments]} | {
        name: next_stages[name] for name in case["next_stages"] if name in next_stages
    }


@contextmanager
def time_stage(name):
    start = time.perf_counter()
    cpu = time.process_time()
    yield
    seconds = time.perf_counter() - start
    cpu = time.process_time() - cpu
    peak = get_peak_megabytes(resource.getrusage(resource.RUSAGE_SELF))
    print(json.dumps({"stage": name, "seconds": seconds, "cpu": cpu, "megabytes": peak}), flush=True)


def get_peak_megabytes(usage):
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def run_in_python(case, read_arguments, node, workers):
    """An import counts in the stage that first needs it. A baseline reads or writes the same bytes with Polars."""
    command = case["command"]
    run_options = {"seed": 0, "workers": workers, "quiet": True}
    with time_stage("import"):
        import polars as pl

        import nodeloom as nl
        from nodeloom.io.output import write_table

        read = nl.read
    with time_stage("read"):
        graph = read(**read_arguments, triples=command == "relations")
    with time_stage("baseline of read"):
        for path in (read_arguments[name] for name in ("edges", "nodes", "graphs") if name in read_arguments):
            pl.read_csv(path, infer_schema=False)
    with time_stage("learn"):
        if command == "info":
            nl.info(graph)
        elif command == "convert":
            graph.save("graph.nodeloom")
        elif command == "walks":
            nl.walks(graph, case["method"], **run_options).save("out.txt")
        else:
            result = getattr(nl, command.replace("-", "_"))(graph, case["method"], **run_options)
    if command in COMMANDS_WITHOUT_MODEL:
        return
    with time_stage("write"):
        result.save("out.csv") if command == "embed" else write_table(result.table, "out.csv")
    with time_stage("baseline of write"):
        (result.to_frame() if command == "embed" else result.table).write_csv("baseline.csv")
    with time_stage("save"):
        result.model.save("model")
    next_stages = {
        "report": lambda: result.report("report.html"),
        "predict": lambda: nl.predict("model", graph, **run_options),
        "explain": lambda: nl.explain("model", graph, node, **run_options),
        "similar": lambda: nl.similar("out.csv", node),
        "plot": lambda: nl.plot("out.csv", "map.html", nodes=read_arguments["nodes"], workers=workers, quiet=True),
    }
    for name in case["next_stages"]:
        with time_stage(name):
            next_stages[name]()
    if command != "embed":
        print(
            *(diagnostic.message for diagnostic in result.diagnostics),
            result.summary,
            sep="\n",
            file=sys.stderr,
            flush=True,
        )


if __name__ == "__main__":
    run_in_python(*json.loads(sys.argv[1]))
    os._exit(0)  # as the command does
