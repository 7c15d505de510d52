"""Neither a repeated option nor a failed output loses anything silently."""

import json
from pathlib import Path

import networkx as nx
import pytest

import nodeloom as nl
from nodeloom.cli import commands, run
from nodeloom.io import output


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nx.write_edgelist(nx.karate_club_graph(), "edges.txt", data=False)


@pytest.mark.parametrize(
    "line",
    [
        "classify edges.txt --nodes a.csv --nodes b.csv",
        "classify edges.txt --metric auc --metric=f1",
        "embed edges.txt --method line --method gcn",
        "embed edges.txt --dimensions 8 --dimensions 8",
        "predict model edges.txt --output a.csv -o b.csv",
        "similar vectors.csv a b --top 1 --top 2",
    ],
)
def test_run_repeated_option_is_rejected(capsys, line):
    assert run(line.split()) == 2
    flag = [word for word in line.split() if word.startswith("-")][-1].split("=")[0]
    assert f"{flag} takes one value" in capsys.readouterr().err


def test_run_config_with_two_spellings_of_a_key_is_rejected(capsys):
    Path("options.toml").write_text("num-walks = 1\nnum_walks = 2\n")
    assert run(["walks", "edges.txt", "--config", "options.toml"]) == 2
    assert "--num-walks" in capsys.readouterr().err


@pytest.mark.parametrize("failed", [["model"], ["out.csv"], ["summary"], ["page.html"], ["model", "out.csv"]])
def test_run_failed_output_keeps_the_others(monkeypatch, capsys, failed):
    writers = {
        "model": (nl.Model, "save"),
        "out.csv": (output, "write_table"),
        "summary": (commands, "print_summary"),
        "page.html": (nl.Result, "report"),
    }
    monkeypatch.setattr(nl.Result, "report", lambda _, path: Path(path).touch())
    for name in failed:

        def raise_error(*_, name=name):
            raise nl.InputError(f"Cannot write {name}: no space left.")

        monkeypatch.setattr(*writers[name], raise_error)
    line = "communities edges.txt --seed 0 --json -o out.csv --save model --report page.html"
    assert run(line.split()) == 2
    captured = capsys.readouterr()
    assert all(f"Cannot write {name}" in captured.err for name in failed)
    assert all(Path(name).exists() != (name in failed) for name in ("model", "out.csv", "page.html"))
    assert ("save" in json.loads(captured.out)) != ("model" in failed)
