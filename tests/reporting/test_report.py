import html
import json
import re
import shlex
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import average_precision_score, confusion_matrix

import nodeloom as nl
from nodeloom.cli import run
from nodeloom.reporting.charts import MAX_CLASSES, compute_confusion_matrix
from nodeloom.reporting.run_charts import compute_precision_recall

RUN_OPTIONS = {"seed": 0, "workers": 1, "quiet": True}
NODE2VEC_FLAGS = "--method node2vec --dimensions 8 --num-walks 4 --walk-length 10"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    """90 nodes in 3 communities, which are also 15 small graphs."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    nodes = np.arange(90)
    sources = nodes.repeat(4)
    targets = sources // 30 * 30 + rng.integers(30, size=360)
    edges = pl.DataFrame({"source": sources, "target": targets})
    edges.write_csv("edges.csv")
    edges.with_columns(relation=pl.Series(["r", "s"] * 180)).write_csv("triples.csv")
    teams = pl.DataFrame({"id": nodes, "label": [f"team {node // 30}" for node in nodes], "size": nodes / 7})
    teams.with_columns(tags=pl.col("label") + "|all", anomalous=(pl.col("id") < 5).cast(int)).write_csv("nodes.csv")
    pl.DataFrame({"source": nodes, "target": nodes // 6 * 6}).write_csv("stars.csv")
    pl.DataFrame({"id": nodes, "graph": nodes // 6, "size": nodes // 6 % 2}).write_csv("members.csv")
    pl.DataFrame({"graph": range(15), "label": ["a", "b"] * 7 + ["a"]}).write_csv("graphs.csv")


class Page:
    def __init__(self, path="r.html"):
        self.text = re.sub(r"<script>.*?</script>", "", Path(path).read_text("utf-8"), flags=re.DOTALL)
        *self.charts, self.plot = map(json.loads, re.findall(r'"application/json"[^>]*>(.*?)</script>', self.text))
        self.titles = re.findall("<h3>(.*?)</h3>", self.text)
        self.colorings = [coloring["name"] for coloring in self.plot["colorings"]]
        self.command = html.unescape(re.sub("<.*?>", "", "".join(re.findall('"command">(.*?)</pre>', self.text))))
        self.settings = dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", self.text))


def run_with_report(line):
    assert run([*shlex.split(line), "--report", "r.html", "-o", "out.csv", "--seed", "0", "--workers", "1"]) == 0
    return Page()


@pytest.mark.parametrize(
    ("task", "options", "titles", "first_coloring"),
    [
        ("embed edges.csv --nodes nodes.csv", NODE2VEC_FLAGS, ["Training: skip-gram"], "label"),
        ("classify edges.csv --nodes nodes.csv", "--effort low", ["Confusion matrix", "Model selection"], "prediction"),
        ("classify edges.csv --nodes nodes.csv --label tags", NODE2VEC_FLAGS, ["Precision and recall"], "prediction"),
        (
            "classify edges.csv --nodes nodes.csv --label size",
            "--method gcn --epochs 5",
            ["Predicted against true", "Training: gcn", "Over-smoothing by GNN layer"],
            "prediction",
        ),
        (
            "links edges.csv",
            NODE2VEC_FLAGS,
            ["Recall of the suggestions", "Precision-recall curve", "Ranks", "Highest scores"],
            "degree",
        ),
        ("relations triples.csv", "--method distmult --epochs 2", ["Ranks", "Training: distmult"], "degree"),
        (
            "graphs stars.csv --nodes members.csv --graphs graphs.csv",
            "--method gcn --epochs 2 --folds 2",
            ["Confusion matrix"],
            "prediction",
        ),
        ("communities edges.csv", "", ["Community sizes", "Resolution search"], "community"),
        (
            "anomalies edges.csv --nodes nodes.csv --label anomalous",
            "",
            ["Top anomalies", "Precision-recall curve"],
            "score",
        ),
    ],
)
def test_report_for_each_task_and_predict_has_expected_charts(task, options, titles, first_coloring):
    page = run_with_report(f"{task} {options} --save model")
    assert set(titles) <= set(page.titles)
    assert page.colorings[0] == first_coloring
    assert len(page.plot["ids"]) == (15 if task.startswith("graphs") else 90)
    assert "(95%:" not in page.text  # metrics are tables, not summary lines
    prediction_page = run_with_report(f"predict model {task.split(' ', 1)[1]}")
    assert prediction_page.command.startswith("nodeloom predict model ")
    assert (prediction_page.plot["ids"], prediction_page.colorings) == (page.plot["ids"], page.colorings)
    assert prediction_page.settings.items() <= page.settings.items()


@pytest.mark.parametrize("options", ["", "--method gcn --epochs 2"])
def test_report_unlabeled_graphs_has_plot(options):
    page = run_with_report(f"graphs stars.csv --nodes members.csv {options}")
    assert (len(page.plot["ids"]), page.colorings) == (15, [])


def test_report_scores_and_confusion_matrix_match_metrics(capsys):
    page = run_with_report(f"classify edges.csv --nodes nodes.csv {NODE2VEC_FLAGS} --json")
    metrics = json.loads(printed := capsys.readouterr().out)["metrics"]
    assert len(printed) < 2000
    low, high = metrics["interval"]["accuracy"]
    row = re.sub("<.*?>", " ", re.search("<td>accuracy.*?</tr>", page.text, re.DOTALL)[0]).split()
    assert row[1:] == f"{metrics['accuracy']:.3f} {low:.3f} to {high:.3f} {metrics['baseline']['accuracy']:.3f}".split()
    counts = np.array([[int(text or 0) for text in row] for row in page.charts[0][0][0]["text"]])
    assert (counts.sum(), counts.trace() / counts.sum()) == (metrics["nodes"], metrics["accuracy"])


def test_report_hits_chart_counts_unseen_triples_as_misses(capsys):
    Path("test.csv").write_text("source,relation,target\n0,r,29\n31,s,58\nunseen,r,1\n")
    page = run_with_report("relations triples.csv --test test.csv --method distmult --epochs 2 --json")
    metrics = json.loads(capsys.readouterr().out)["metrics"]
    ((model_trace, _), _) = page.charts[0]
    assert model_trace["y"][-1] == pytest.approx(1 - metrics["unseen"] / 3, abs=1e-5) != 1
    assert model_trace["y"][0] == pytest.approx(metrics["hits@1"], abs=1e-5)


def test_report_gnn_with_walks_has_two_training_charts():
    pl.read_csv("nodes.csv").select("id", "label").write_csv("labels.csv")
    titles = run_with_report(
        "classify edges.csv --nodes labels.csv --method gcn --epochs 2 --featureless learned"
    ).titles
    assert [title for title in titles if "Training" in title] == ["Training: skip-gram", "Training: gcn"]


def test_report_modularity_is_that_of_the_partition():
    assert re.search(r"<td>modularity</td>\s*<td[^>]*><b>0.000<", run_with_report("communities edges.csv --k 1").text)


def test_report_resumed_quiet_run_is_identical_and_silent(capsys, monkeypatch):
    monkeypatch.setattr(
        "nodeloom.training.checkpoint.MAX_SAVE_TIME_FRACTION", 1e9
    )  # so that even this short run is saved
    arguments = f"embed edges.csv {NODE2VEC_FLAGS} --checkpoint saved --quiet -o v.csv --report r.html".split()
    assert run(arguments) == 0
    first = Path("v.csv").read_bytes()
    page = Page()
    assert list(Path("saved").glob("stage-*"))
    assert "the checkpoint keeps its seed" in page.text
    assert run(shlex.split(page.command)[1:]) == 0
    assert (Path("v.csv").read_bytes(), Page().plot) == (first, page.plot)
    assert capsys.readouterr() == ("", "")


def test_report_command_line_reproduces_run():
    Path("edges.csv").rename(name := "it's $my <edges>.csv")
    assert run(["embed", name, *NODE2VEC_FLAGS.split(), "--seed", "3", "-o", "v.csv", "--report", "r.html"]) == 0
    first = Path("v.csv").read_bytes()
    (program, *arguments) = shlex.split(Page().command)
    assert (program, arguments[1], arguments[-2]) == ("nodeloom", name, "--workers")
    Path("v.csv").unlink()
    assert run(arguments) == 0
    assert Path("v.csv").read_bytes() == first
    assert "no seed" not in Page().text


def test_report_python_call_reproduces_run():
    graph = nl.read("edges.csv")
    method = nl.GNN(aggregate=nl.Attention("bilinear", heads=2), epochs=2)
    (vectors := nl.embed(graph, method, **RUN_OPTIONS)).report("r.html")
    np.testing.assert_array_equal(eval(Page().command, {"nl": nl, "graph": graph}), vectors)
    nl.communities(graph, quiet=True).report("r.html")
    assert "no seed, so it cannot be repeated exactly" in Page().text


def test_plot_with_task_table_colors_by_community():
    assert (
        run(f"embed edges.csv {NODE2VEC_FLAGS} -o v.npz".split())
        == run(["communities", "edges.csv", "-o", "g.csv"])
        == 0
    )
    assert run(["plot", "v.npz", "--nodes", "g.csv", "-o", "r.html"]) == 0
    (coloring,) = Page().plot["colorings"]
    communities = dict(pl.read_csv("g.csv", infer_schema=False).rows())
    assert [coloring["texts"][code] for code in coloring["codes"]] == [communities[id] for id in Page().plot["ids"]]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("embed edges.csv --report r.pdf", "End it in .html"),
        ("embed edges.csv --report missing/r.html", "does not exist"),
        ("embed edges.csv --report r.html --save r.html", "both name"),
        ("plot v.csv -o map.svg", ".png"),
        ("plot v.csv -o r.html --label team", "--nodes"),
        ("plot v.csv -o r.html --nodes nodes.csv --label team", "names no column"),
        ("plot v.csv -o r.html --nodes nodes.csv --label id", "column of ids"),
        ("plot v.csv -o r.html --nodes edges.csv", "List each once"),
        ("plot v.csv -o r.html --nodes unknown_ids.csv", "none of its ids has a vector"),
    ],
)
def test_report_and_plot_invalid_arguments_fail_before_any_work(line, message, capsys):
    nl.Embedding(range(3), np.eye(3)).save("v.csv")
    Path("unknown_ids.csv").write_text("id,label\nx,a\n")
    assert run(line.split()) == 2
    error = capsys.readouterr().err
    assert message in error
    assert error.count("\n") == 1
    assert not Path("r.html").exists()


def test_compute_precision_recall_integrates_to_average_precision():
    positives, negatives = np.random.default_rng(0).integers([[3], [0]], 12, (2, 200))
    precision, recall = compute_precision_recall(positives, negatives)
    expected = average_precision_score([1] * 200 + [0] * 200, np.r_[positives, negatives])
    assert np.diff(recall, prepend=0) @ precision == pytest.approx(expected)


def test_compute_confusion_matrix_merges_rare_classes():
    y_true, y_pred = np.random.default_rng(0).geometric(0.1, (2, 3000)) - 1
    counts, names = compute_confusion_matrix(y_true, y_pred, list(map(str, range(200))))
    expected = confusion_matrix(y_true, y_pred, labels=list(map(int, names[:-1])))
    np.testing.assert_array_equal(counts[:-1, :-1], expected)
    assert (len(expected), counts.sum()) == (MAX_CLASSES, 3000)
